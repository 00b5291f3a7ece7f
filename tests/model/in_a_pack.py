"""A model on a deep forest in one pack, against its stock class on one path at a time. All in this process."""

import torch

from framework.model.attention import as_stock
from framework.model.head import LOGP, ReadOut
from framework.parallel.shard import Pack, Shard, Variant
from tests.parallel import dense

# A trunk of 20 segments, which is scanned in strides, beside trees in no helpful order.
_TURNS = dense.conversations(20, 4, (1, 3), (1, 2))
FOREST = dense.forest_of(
    *((end - start, parent) for start, end, parent in _TURNS.segments),
    *((length, parent if parent < 0 else parent + len(_TURNS.segments)) for length, parent in [(9, -1), (1, -1)]),
    *((length, parent + len(_TURNS.segments)) for length, parent in [(12, 0), (2, 0), (3, 1), (8, 3)]),
)


def errors(policy, vocabulary=44, seed=0):
    """The relative errors of some paths' log-probs, less their mean, and of the gradient of the body's weights."""
    draw, sees = torch.Generator().manual_seed(seed), dense.visible(FOREST)
    ids, leaves = torch.randint(vocabulary, (FOREST.size,), generator=draw), FOREST.table[1, FOREST.leaves] - 1
    paths = [sees[last].nonzero()[:, 0] for last in leaves[[0, 9, -3, -1]]]
    targets, module = torch.cat(paths), policy.module.eval()
    labels, upstream = (
        torch.randint(vocabulary, targets.shape, generator=draw),
        torch.randn(len(targets), generator=draw),
    )
    pack = Pack(ids, FOREST.positions(torch.arange(len(ids))), FOREST, targets, labels)
    logp = policy.read(Shard.of(pack, Variant(), policy.mesh), ReadOut())[:, LOGP]
    with as_stock(module.model):
        logits = torch.cat([module(ids[path][None], None, None, torch.arange(len(path))) for path in paths])
    stock = logits.log_softmax(1).gather(1, labels[:, None])[:, 0]

    trained = [weight for weight in policy.source.family.body(module.model).parameters() if weight.requires_grad]
    ours, theirs = (
        torch.cat([part.flatten() for part in torch.autograd.grad(out, trained, upstream, materialize_grads=True)])
        for out in (logp, stock)
    )
    return ((logp - stock).norm() / (stock - stock.mean()).norm()).item(), (
        (ours - theirs).norm() / theirs.norm()
    ).item()
