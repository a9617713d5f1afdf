"""`occfm run`: the worker process. `service.py` joins the group and runs each shard on a thread."""
