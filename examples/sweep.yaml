# A W&B sweep over the rate, the temperature and the strength of the colour views.
#
#   wandb sweep --project crl_lightning examples/sweep.yaml
#   DATA=photos/ LABELED=labeled/ wandb agent SWEEP_ID
#
# The paths come from the agent's environment, so they are not sent to W&B.
method: bayes
run_cap: 20
metric:
  # Choosing by a held-out score would make that score optimistic, and void the certificates.
  name: verdict/accuracy
  goal: maximize
parameters:
  optimizer.lr:
    distribution: log_uniform_values
    min: 0.0005
    max: 0.02
  method.temperature:
    values: [0.1, 0.2, 0.5]
  views.jitter_strength:
    values: [0.25, 0.5, 1.0]
  epochs:
    value: 10
command:
  - sh
  - -c
  - exec crl pretrain --data "$DATA" --labeled "${LABELED:-$DATA}" --out "runs/$WANDB_RUN_ID" "$@"
  - crl
  - ${args}
