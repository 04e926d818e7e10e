"""The same program as `crl`. With no arguments, it pretrains on scikit-learn's digits."""

from crl_lightning.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
