"""Packs an encoder to about 6 bits a weight, for transfer to a machine that cannot download it."""

import io
import unicodedata
import zlib
from collections.abc import Iterable
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModel, AutoTokenizer

# The rounding error is then 1.8% of a row's root mean square, and the entropy 6 bits a weight.
_STEPS_PER_RMS = 16
_TOKENIZER_BATCH_SIZE = 10_000
_EMOJI_CODE_POINTS = range(0x1F300, 0x1FB00)
_UNINFORMATIVE_WORDS = {"face", "with", "and", "sign", "symbol"}


def pack_encoder(name: str, texts: Iterable[str], directory: Path) -> None:
    """Write the Hugging Face encoder `name` to `directory`, with only the embeddings that `texts` need."""
    model = AutoModel.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name).backend_tokenizer
    embeddings = model.get_input_embeddings().weight.detach()
    is_used = torch.zeros(len(embeddings), 1, dtype=torch.bool)
    for batch in batched(texts, _TOKENIZER_BATCH_SIZE):
        is_used[list({index for encoding in tokenizer.encode_batch_fast(batch) for index in encoding.ids})] = True
    embeddings *= is_used
    directory.mkdir(parents=True)
    (directory / "tokenizer.json.z").write_bytes(zlib.compress(tokenizer.to_str().encode()))
    for key, tensor in model.state_dict().items():
        (directory / f"{key}.weights").write_bytes(_quantize(tensor.float().numpy()))
    # Written last, so that it marks a complete directory.
    model.config.save_pretrained(directory)


def unpack_encoder(directory: Path) -> tuple[Any, Tokenizer]:
    """Return the model and the tokenizer that `pack_encoder` wrote."""
    model = AutoModel.from_config(AutoConfig.from_pretrained(directory), dtype=torch.float32)
    model.load_state_dict({path.stem: _dequantize(path.read_bytes()) for path in directory.glob("*.weights")})
    tokenizer = Tokenizer.from_str(zlib.decompress((directory / "tokenizer.json.z").read_bytes()).decode())
    _add_missing_emoji(model, tokenizer)
    return model, tokenizer


@torch.no_grad()
def _add_missing_emoji(model: Any, tokenizer: Tokenizer) -> None:
    """Give each emoji that is newer than the vocabulary a token, embedded as the mean of its Unicode name's words.

    Such an emoji is often all that shows a post's sentiment.
    """
    embeddings = model.get_input_embeddings().weight
    added = {}
    for emoji in map(chr, _EMOJI_CODE_POINTS):
        words = [word for word in unicodedata.name(emoji, "").lower().split() if word not in _UNINFORMATIVE_WORDS]
        vectors = embeddings[tokenizer.encode(" ".join(words), add_special_tokens=False).ids]
        if tokenizer.token_to_id(emoji) is None and vectors.any():
            mean = vectors.mean(0)
            added[emoji] = mean * vectors.norm(dim=1).max() / mean.norm()
    tokenizer.add_tokens(list(added))
    model.resize_token_embeddings(tokenizer.get_vocab_size(), mean_resizing=False)
    for emoji, vector in added.items():
        model.get_input_embeddings().weight[tokenizer.token_to_id(emoji)] = vector


def _quantize(weights: np.ndarray[Any, Any]) -> bytes:
    buffer = io.BytesIO()
    if weights.ndim == 1:
        np.savez(buffer, values=weights)
    else:
        row_indices = np.flatnonzero(weights.any(1))
        rows = weights[row_indices]
        scales = np.maximum(np.sqrt(np.square(rows).mean(1)) / _STEPS_PER_RMS, np.abs(rows).max(1) / 127)[:, None]
        codes = np.rint(rows / scales).astype(np.int8)
        np.savez(buffer, codes=codes, scales=scales, row_indices=row_indices, shape=weights.shape)
    # The codes have no repeated sequences, so only the entropy coder is worth its time.
    compressor = zlib.compressobj(memLevel=9, strategy=zlib.Z_HUFFMAN_ONLY)
    return compressor.compress(buffer.getbuffer()) + compressor.flush()


def _dequantize(data: bytes) -> torch.Tensor:
    arrays = np.load(io.BytesIO(zlib.decompress(data)))
    if "values" in arrays:
        return torch.from_numpy(arrays["values"])
    weights = np.zeros(arrays["shape"], np.float32)
    weights[arrays["row_indices"]] = arrays["codes"] * arrays["scales"]
    return torch.from_numpy(weights)
