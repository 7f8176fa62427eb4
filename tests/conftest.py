"""Tiny models with real tokenizers, and the published datasets if they are available."""

import functools
import os
from pathlib import Path

import hypothesis
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Cache converted models in a temporary directory, but keep HF_HOME for downloaded models."""
    from huggingface_hub.constants import HF_HOME

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        # Some tests run a module of the support package in a subprocess.
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def dataset_root():
    if not os.environ.get("DINEX_TEST_DATA"):
        pytest.skip("DINEX_TEST_DATA is not set to the directory of the published datasets")
    return Path(os.environ["DINEX_TEST_DATA"])


@pytest.fixture(scope="session")
def create_tiny_model(tmp_path_factory):
    """Return a function that maps a model family to the directory of a tiny random model.

    Dropout is disabled, so that losses can be compared.
    """
    import torch
    import transformers as hf

    encoder_options = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 48,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "initializer_range": 0.2,
    }
    minilm = "sentence-transformers/all-MiniLM-L6-v2"
    t5_options = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    families = {
        "bert": (minilm, hf.BertConfig(**encoder_options)),
        "distilbert": (
            minilm,
            hf.DistilBertConfig(
                dim=32, n_layers=2, n_heads=4, hidden_dim=48, dropout=0.0, attention_dropout=0.0
            ),
        ),
        "roberta": (
            "FacebookAI/roberta-base",
            hf.RobertaConfig(**encoder_options, type_vocab_size=1),
        ),
        "llama": (
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            hf.LlamaConfig(
                vocab_size=49152,
                hidden_size=64,
                intermediate_size=48,
                num_hidden_layers=2,
                num_attention_heads=2,
                num_key_value_heads=1,
                initializer_range=0.2,
                tie_word_embeddings=True,
            ),
        ),
        "t5": (
            "google/flan-t5-small",
            hf.T5Config(
                **t5_options,
                dropout_rate=0.0,
                feed_forward_proj="gated-gelu",
                decoder_start_token_id=0,
            ),
        ),
    }

    @functools.cache
    def create_model(family):
        tokenizer_name, config = families[family]
        directory = tmp_path_factory.mktemp(family)
        generator_classes = {"t5": hf.AutoModelForSeq2SeqLM, "llama": hf.AutoModelForCausalLM}
        model_class = generator_classes.get(family, hf.AutoModel)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model_class.from_config(config).save_pretrained(directory)
        hf.AutoTokenizer.from_pretrained(tokenizer_name).save_pretrained(directory)
        return directory

    return create_model


@pytest.fixture(scope="session")
def flan_directory():
    from dinex.models.sources import ModelSource

    return ModelSource.from_name("google/flan-t5-small").fetch_files()
