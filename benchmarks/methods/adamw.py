"""One hidden layer in PyTorch, trained by AdamW with a one-cycle learning rate."""

import time
from contextlib import nullcontext

import numpy as np
import torch


class Network(torch.nn.Module):
    """One hidden layer of ReLU or squares. With squares it also has a linear term, as dpoly's network does."""

    def __init__(self, width, units, outputs, activation):
        super().__init__()
        self.units, self.activation = units, activation
        self.first = torch.nn.Linear(width, units + (outputs if activation == "square" else 0))
        self.second = torch.nn.Linear(units, outputs)

    def forward(self, x):
        hidden = self.first(x)
        if self.activation == "relu":
            return self.second(hidden.relu())
        return self.second(hidden[:, : self.units].square()) + hidden[:, self.units :]


def train(
    split,
    *,
    units=40,
    activation="square",
    epochs=8,
    rate=0.003,
    decay=1.0,
    batch=256,
    seed=0,
    device="cpu",
    bfloat16=False,
):
    """Train, and return (seconds, test error) for each epoch. Centring the data is timed, and testing is not.

    With `bfloat16`, the data and the products have that type, and the weights stay in float32.
    """
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)
    classes, codes = np.unique(split.y, return_inverse=True)
    start = time.perf_counter()
    X = torch.tensor(split.X, dtype=torch.float32, device=device)
    mean, scale = X.mean(dim=0), 1 / 255 if split.X.dtype == np.uint8 else 1
    X.sub_(mean)
    if scale != 1:
        X.mul_(scale)
    if bfloat16:
        X = X.bfloat16()
    binary = len(classes) == 2
    y = torch.tensor(codes[:, None], dtype=torch.float32) if binary else torch.tensor(codes)
    y = y.to(device)
    loss = torch.nn.BCEWithLogitsLoss() if binary else torch.nn.CrossEntropyLoss()
    network = Network(X.shape[1], units, 1 if binary else len(classes), activation).to(device)
    optimizer = torch.optim.AdamW(network.parameters(), rate, weight_decay=decay, fused=True)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=epochs * -(-len(X) // batch))
    seconds, curve = 0.0, []
    for _ in range(epochs):
        for rows in torch.randperm(len(X), device=device).split(batch):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16) if bfloat16 else nullcontext():
                scores = network(X.index_select(0, rows))
            loss(scores.float(), y[rows]).backward()
            optimizer.step()
            cycle.step()
        network.second.bias.cpu()  # On a GPU, this copy waits until the queued steps are done.
        seconds += time.perf_counter() - start
        with torch.no_grad():
            tiles = (
                torch.tensor(split.X_test[i : i + 4096], device=device)
                for i in range(0, len(split.X_test), 4096)
            )
            raw = torch.cat([network((tile - mean) * scale) for tile in tiles]).cpu().numpy()
        curve.append(
            (seconds, split.error(classes[(raw[:, 0] > 0).astype(int) if binary else raw.argmax(axis=1)]))
        )
        start = time.perf_counter()
    torch.set_flush_denormal(False)
    return curve
