"""A plain DDP script. The lines marked with an arrow are all that trainbench adds."""

import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from trainbench import Clock  # <-

clock = Clock()  # <- before the model is built
on_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
batch_size = int(os.environ["TRAINBENCH_GLOBAL_BATCH_SIZE"])
torch.manual_seed(clock.seed)  # <-
bigrams = torch.nn.Sequential(torch.nn.Embedding(256, 32), torch.nn.Linear(32, 256)).to(device)
model = torch.nn.parallel.DistributedDataParallel(bigrams)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-2)

clock.start()  # <- before the data is touched
path = Path(os.environ["TRAINBENCH_DATA_FOLDER"], "tokens.bin")
tokens = torch.from_numpy(np.fromfile(path, dtype=np.uint8)).to(device)
train, held_out = tokens[:-8192], tokens[-8192:].long()
for step in range(1, 1001):
    at = torch.randint(len(train) - 1, (batch_size,)).chunk(dist.get_world_size())[dist.get_rank()]
    cross_entropy(model(train[at].long()), train[at + 1].long()).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        with torch.no_grad():
            loss = cross_entropy(bigrams(held_out[:-1]), held_out[1:]).item()
        if clock.stops_at(loss, samples=step * batch_size):  # <- the same answer on every rank
            break
dist.destroy_process_group()
