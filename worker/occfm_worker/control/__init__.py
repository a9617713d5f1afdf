"""What operators do from outside a worker: `occfm status`, `model`, `dead-letters` and `reshard`.

`models.py` finds stored models, which `description.py` and `explanation.py` look into. `steering.py` sends
commands to the shards. Each function returns plain data for `commands/` to print. Where that is a dictionary,
it is the object that `--json` prints, so its keys are public.
"""
