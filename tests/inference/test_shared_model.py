"""Threads can share one loaded model."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.models import create_layers_model
from support.samples import NLI_ROWS
from torch.nn.modules.module import register_module_forward_pre_hook

import dinex


@pytest.mark.parametrize("family", ["bert", "distilbert"])
def test_attention_in_one_thread_does_not_change_another_threads_rows(
    create_tiny_model, tmp_path, family
):
    model = dinex.load(create_layers_model(tmp_path, create_tiny_model(family), NLI_ROWS))
    rows = [row.fields for row in NLI_ROWS]
    expected = model.interpret(rows)
    expected_attention = model.interpret(rows[:1], attention=True)
    concurrent_results = []

    def interpret_concurrently(module, _args):
        is_eager = getattr(getattr(module, "config", None), "_attn_implementation", "") == "eager"
        if is_eager and not concurrent_results:
            concurrent_results.append(None)
            with ThreadPoolExecutor(1) as executor:
                concurrent_results[0] = executor.submit(model.interpret, rows).result()

    # The hook runs the second thread in the middle of the first one's attention pass.
    with register_module_forward_pre_hook(interpret_concurrently):
        assert model.interpret(rows[:1], attention=True) == expected_attention
    assert concurrent_results == [expected]
