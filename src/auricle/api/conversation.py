"""Reads OpenAI-shaped chat messages into turns of text and the audio that they carry."""

import binascii
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from auricle.api.source import AudioSource
from auricle.errors import BadAudio, InvalidRequest
from auricle.models.phi4.prompt import Turn

Message = Mapping[str, Any]

ROLES: dict[str, Any] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
UNSUPPORTED_PARTS = {"image_url": "Images", "image": "Images", "video_url": "Videos", "file": "Files"}


@dataclass(frozen=True)
class Attachment:
    """Audio that is not decoded yet, not even from base64, so that only one clip at a time is."""

    content: AudioSource
    hint: str = ""
    is_base64: bool = False

    def source(self) -> AudioSource:
        if not (self.is_base64 and isinstance(self.content, str)):
            return self.content
        try:
            return binascii.a2b_base64(self.content)
        except ValueError as error:
            raise BadAudio("The audio is not valid base64.", "messages") from error


@dataclass
class Conversation:
    turns: list[Turn] = field(default_factory=list)
    attachments: list[Attachment] = field(default_factory=list)

    @property
    def num_characters(self) -> int:
        return sum(len(part) for turn in self.turns for part in turn.parts if isinstance(part, str))


def read_messages(messages: Sequence[Message], max_clips: int) -> Conversation:
    if not isinstance(messages, list | tuple) or not messages:
        raise _refusal("messages must be a list of at least one message.")
    conversation = Conversation()
    for message in messages:
        role, contents = _role_and_contents(message)
        parts: list[str | int] = []
        for content in map(_read_part, contents):
            if isinstance(content, str):
                parts.append(content)
            else:
                parts.append(len(conversation.attachments))
                conversation.attachments.append(content)
        conversation.turns.append(Turn(ROLES[role], parts))
    if len(conversation.attachments) > max_clips:
        raise _refusal(f"This chat has {len(conversation.attachments)} clips, and the limit is {max_clips}.")
    return conversation


def _refusal(message: str) -> InvalidRequest:
    return InvalidRequest(message, "messages")


def _role_and_contents(message: Message) -> tuple[str, Sequence[Any]]:
    if not isinstance(message, Mapping):
        raise _refusal("Each message must be an object with a role and content.")
    role, content = message.get("role"), message.get("content")
    if role in ("tool", "function") or any(
        message.get(key) for key in ("tool_calls", "function_call", "tools")
    ):
        raise _refusal("Tools are not supported.")
    if message.get("audio"):
        raise _refusal("Spoken output is not supported.")
    if not isinstance(role, str) or role not in ROLES:
        raise _refusal(f"A message's role must be one of {', '.join(ROLES)}.")
    if isinstance(content, list | tuple):
        return role, content
    if isinstance(content, str) or (content is None and role == "assistant"):
        return role, [content or ""]
    raise _refusal("A message's content must be a string or a list of parts.")


def _read_part(part: Any) -> str | Attachment:
    match part:
        case str(text) | {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "input_audio", "input_audio": {"data": str(data)} as audio}:
            if data.startswith("data:"):
                return _read_data_url(data)
            return Attachment(data, f"audio.{audio.get('format')!s:.64}", is_base64=True)
        case {"type": "audio_url", "audio_url": {"url": str(url)} | str(url)}:
            return _read_data_url(url)
        case {"type": "audio", "audio": source}:
            return Attachment(source)
        case {"type": str(kind)} if kind in UNSUPPORTED_PARTS:
            raise _refusal(f"{UNSUPPORTED_PARTS[kind]} are not supported; send text and audio.")
    raise _refusal("A content part must be a well-formed text, input_audio or audio_url part.")


def _read_data_url(url: str) -> Attachment:
    header, comma, data = url.partition(",")
    if not (header[:5].lower() == "data:" and header[-7:].lower() == ";base64" and comma):
        raise _refusal("An audio_url must be a data URL in base64, like data:audio/wav;base64,....")
    return Attachment(data, header[5:-7][:256], is_base64=True)
