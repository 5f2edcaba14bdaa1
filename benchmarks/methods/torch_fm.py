"""A factorization machine in PyTorch, with sparse gradients, on CSR rows."""

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, embedding, mse_loss


class FactorizationMachine:
    """`decay` is the penalty on the squared weights that a row uses, as in libFM's SGD."""

    def __init__(self, width, classifies, factors, rate, decay, batch=2048, optimizer="Adagrad"):
        torch.manual_seed(0)
        self.classifies, self.decay, self.batch = classifies, decay, batch
        self.table = (0.01 * torch.randn(width, 1 + factors)).requires_grad_()
        self.intercept = torch.zeros(1, requires_grad=True)
        self.optimizers = (
            getattr(torch.optim, optimizer)([self.table], rate),
            torch.optim.Adam([self.intercept], 1e-3),
        )
        self.rng, self.offset = np.random.default_rng(0), None

    def _forward(self, indices, values):
        """The raw predictions and the penalty. Each feature is looked up once, so its sparse gradient has one row."""
        used, places = torch.unique(indices, return_inverse=True)
        rows = embedding(places, embedding(used, self.table, sparse=True)) * values[..., None]
        sums, squares = rows.sum(1), rows.square().sum(1)
        pairs = (sums[:, 1:].square() - squares[:, 1:]).sum(1) / 2
        return self.offset + self.intercept + sums[:, 0] + pairs, squares.sum(1).mean()

    def epoch(self, rows, y):
        """Train for one epoch. `rows` is the pair of tensors that `padded` returns."""
        if self.offset is None:
            self.offset = float(np.log(y.mean() / (1 - y.mean())) if self.classifies else y.mean())
        y, loss = (
            torch.tensor(y, dtype=torch.float32),
            binary_cross_entropy_with_logits if self.classifies else mse_loss,
        )
        for batch in torch.from_numpy(self.rng.permutation(len(y))).split(self.batch):
            raw, size = self._forward(rows[0][batch], rows[1][batch])
            (loss(raw, y[batch]) + self.decay * size).backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()

    @torch.no_grad()
    def predict(self, rows):
        raw = torch.cat(
            [self._forward(*each)[0] for each in zip(*(a.split(8192) for a in rows), strict=True)]
        )
        return (raw.double().sigmoid() if self.classifies else raw).numpy()


def padded(X):
    """The indices and the values of a CSR matrix, each as (rows, most non-zeros), padded with zeros."""
    counts = np.diff(X.indptr)
    present = np.arange(counts.max()) < counts[:, None]
    indices, values = np.zeros(present.shape, "i4"), np.zeros(present.shape, "f4")
    indices[present], values[present] = X.indices, X.data
    return torch.from_numpy(indices), torch.from_numpy(values)
