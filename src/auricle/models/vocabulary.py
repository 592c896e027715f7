"""Text to tokens and tokens to bytes, for the byte-level BPE that both models use."""

from collections.abc import Iterable

from tokenizers import Tokenizer

from auricle.models.checkpoint import Checkpoint


def _byte_values() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 upwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


_BYTE_VALUES = _byte_values()


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        with checkpoint.parsing("tokenizer.json"):
            self._whole = Tokenizer.from_file(str(checkpoint.path("tokenizer.json")))
        self._added = self._whole.get_added_tokens_decoder()
        # The same model without its added tokens: no text, however it is spelt, can produce one.
        self._plain = Tokenizer(self._whole.model)
        self._plain.normalizer = self._whole.normalizer
        self._plain.pre_tokenizer = self._whole.pre_tokenizer

    def encode(self, text: str) -> list[int]:
        # JSON can carry a lone surrogate, which is no character.
        text = text.encode(errors="replace").decode()
        # The batch form lets go of the GIL.
        return self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def token_id(self, token: str) -> int | None:
        return self._whole.token_to_id(token)

    def swallows_whitespace(self, token_id: int) -> bool:
        """Whether the whitespace that follows this control token in a text is dropped."""
        return token_id in self._added and self._added[token_id].rstrip

    def spelling(self, token_id: int) -> str:
        """The token as the vocabulary writes it; empty for a row of the logits that has no token."""
        return self._whole.id_to_token(token_id) or ""

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text: nothing if it is special, and perhaps only part of a character."""
        if added := self._added.get(token_id):
            return b"" if added.special else added.content.encode()
        return bytes(_BYTE_VALUES[letter] for letter in self.spelling(token_id))

    def decode(self, token_ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")
