"""`python -m rtd_jax` is `rtd`."""

import sys

from rtd_jax.cli import main

sys.exit(main())
