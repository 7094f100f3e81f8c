"""An old name, until the benchmarks have moved to `bounds`."""

from slicerl.plan.bounds import SPLASH_MATMULS

SPLASH_PRODUCTS = SPLASH_MATMULS
