"""The built-in GRPO loop, as a Ray job.

ray job submit --working-dir . -- python jobs/grpo.py configs/local.yaml [key=value ...]

To write a loop of your own, start from own_trainer.py.
"""

import sys

import fleet

fleet.main(["run", *sys.argv[1:]])
