"""Start torch.distributed as vLLM does, and print where this process then listens."""

import json

import psutil
import torch.distributed

torch.distributed.init_process_group(
    "gloo", init_method="tcp://127.0.0.1:29777", rank=0, world_size=1
)
sockets = psutil.Process().net_connections()
print(json.dumps(sorted({each.laddr.ip for each in sockets if each.status == "LISTEN"})))
