"""Running a job on the hardware: the processes, the Trainer and the final scoring."""
