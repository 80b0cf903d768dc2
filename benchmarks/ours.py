"""What `rtd benchmark` times, as a contender for `race.py`. Its argument is a config, as JSON."""

import json
import sys

from rtd_jax.cli import process
from rtd_jax.config.parsing import parse_settings
from rtd_jax.config.settings import PretrainConfig

if __name__ == "__main__":
    process.set_up()
    process.keep_step_memory()
    import jax

    from rtd_jax.runs.benchmark import StepTimer

    stopwatch = StepTimer(parse_settings(json.loads(sys.argv[1]), PretrainConfig))
    version = {"version": f"jax {jax.__version__}"}
    print(json.dumps(stopwatch.measure(1)), flush=True)
    for line in sys.stdin:
        print(json.dumps(stopwatch.measure(int(line)) | version), flush=True)
