import numpy as np
import pytest
import torch

from trainmark.benchmarks.resnet50.lars import Lars
from trainmark.benchmarks.squad.train import BertAdam
from trainmark.train.optimizers import Lamb, Sgd, split_by_decay

SHAPES = [(4, 3, 3, 3), (5, 4), (5,), (2, 2), (3, 3)]
LEARNING_RATES = [0.5, 2.0, 1.0, 0.1]


def make_weights():
    torch.manual_seed(0)
    weights = [torch.randn(shape) for shape in SHAPES]
    weights[0] = weights[0].contiguous(memory_format=torch.channels_last)
    weights[3].zero_()
    return [torch.nn.Parameter(weight) for weight in weights]


def give_gradients(weights):
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    weights[4].grad.zero_()
    return [weight.grad.double().numpy() for weight in weights]


@pytest.mark.parametrize("trust", [0.001, None])
def test_lars_equals_the_formula_in_float64(trust):
    weights, decay = make_weights(), 0.05
    expected = [weight.detach().double().numpy() for weight in weights]
    velocities = [np.zeros(shape) for shape in SHAPES]
    optimizer = Lars(split_by_decay(weights, decay), lr=0, trust=trust)
    for lr in LEARNING_RATES:
        for w, g, v in zip(expected, give_gradients(weights), velocities, strict=True):
            weight_decay, ratio = decay if w.ndim > 1 else 0, 1
            w_norm, g_norm = np.sqrt((w**2).sum()), np.sqrt((g**2).sum())
            if trust and w.ndim > 1 and w_norm > 0 and g_norm > 0:
                ratio = trust * w_norm / (g_norm + weight_decay * w_norm)
            v[...] = 0.9 * v + lr * ratio * (g + weight_decay * w)
            w -= v
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
    for weight, w in zip(weights, expected, strict=True):
        np.testing.assert_allclose(weight.detach(), w, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("optimizer_class", [Lamb, BertAdam])
def test_lamb_and_bert_adam_equal_their_formulas_in_float64(optimizer_class):
    weights, decay, is_lamb = make_weights(), 0.05, optimizer_class is Lamb
    expected = [weight.detach().double().numpy() for weight in weights]
    moments = [(np.zeros(shape), np.zeros(shape)) for shape in SHAPES]
    optimizer = optimizer_class(split_by_decay(weights, decay), lr=0, betas=(0.66, 0.996))
    for t, lr in enumerate(LEARNING_RATES, start=1):
        for w, g, (m, v) in zip(expected, give_gradients(weights), moments, strict=True):
            m[...], v[...] = 0.66 * m + 0.34 * g, 0.996 * v + 0.004 * g**2
            m_hat, v_hat = (m / (1 - 0.66**t), v / (1 - 0.996**t)) if is_lamb else (m, v)
            u, ratio = m_hat / (np.sqrt(v_hat) + 1e-6) + (decay if w.ndim > 1 else 0) * w, 1
            if is_lamb and w.ndim > 1 and w.any() and u.any():
                ratio = np.sqrt((w**2).sum() / (u**2).sum())
            w -= lr / 10 * ratio * u
        for group in optimizer.param_groups:
            group["lr"] = lr / 10
        optimizer.step()
    for weight, w in zip(weights, expected, strict=True):
        np.testing.assert_allclose(weight.detach(), w, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("optimizer_class", [Sgd, Lars, Lamb, BertAdam])
def test_an_overflowed_step_changes_nothing(optimizer_class):
    def train(factors):
        weights, scaler = make_weights(), torch.amp.GradScaler("cpu")
        optimizer = optimizer_class(split_by_decay(weights, 0.01), lr=0.1)
        for factor in factors:
            optimizer.zero_grad()
            scaler.scale(sum((weight + 1).square().sum() for weight in weights) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return weights

    torch.testing.assert_close(train([float("inf"), 1, float("nan"), 1]), train([1, 1]))
    assert not torch.equal(train([1])[0], make_weights()[0])


def test_sgd_equals_pytorchs():
    def train(optimizer_class):
        weights = make_weights()
        optimizer = optimizer_class(split_by_decay(weights, 0.05), lr=0.1, momentum=0.9)
        for _ in range(3):
            give_gradients(weights)
            optimizer.step()
        return weights

    torch.testing.assert_close(train(Sgd), train(torch.optim.SGD))
