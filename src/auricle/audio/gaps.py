"""How much time is missing before a packet, by its timestamp or, where a format has none, by its place."""

from dataclasses import dataclass

import av

from auricle.audio.container import Track

# Bare streams of frames. FFmpeg numbers the frames that it finds, so its timestamps hide what is lost.
UNTIMED_FORMATS = {"aac", "ac3", "dts", "eac3", "loas", "mp3"}
# In these an undamaged recording may pause.
PAUSING_FORMATS = {"flv", "live_flv", "matroska", "mov", "nut"}
JITTER_S = 0.25
ROUNDING_S = 0.002
# How much silence timestamps alone may add, beyond as much as there has been sound.
UNBACKED_S = 600.0
# Broadcast streams are spliced, and their clock jumps at a splice.
SPLICED_FORMATS, SPLICE_S = {"mpeg", "mpegts"}, 10.0
MAX_PACKET_S = 10.0


@dataclass(frozen=True)
class Gap:
    length_s: float
    is_damage: bool


def packet_s(packet: av.Packet, track: Track) -> float:
    length_s = (packet.duration or 0) * track.tick_s
    return length_s if 0 < length_s <= MAX_PACKET_S else 0


class TimedGaps:
    def __init__(self, track: Track) -> None:
        self._track = track
        self._next_s = track.start_s
        self._ignored_jump_s = 0.0
        self._allowance_s = UNBACKED_S
        self._sound_s = 0.0
        self._position = 0
        self._lost_s: float | None = None

    @property
    def ends_in_damage(self) -> bool:
        return self._lost_s is not None

    def lose(self, packet: av.Packet) -> None:
        self._lost_s = (self._lost_s or 0) + packet_s(packet, self._track)

    def keep(self, packet: av.Packet, pts: int | None, length_s: float) -> Gap | None:
        """Notes a packet that decoded to `length_s` of sound, and gives the gap before it."""
        start_s = self._next_s + (self._lost_s or 0) if pts is None else pts * self._track.tick_s
        jump_s = start_s - self._next_s
        position = packet.pos or self._position
        tolerance_s = ROUNDING_S if self._track.format == "flac" else JITTER_S
        gap = None
        if self._lost_s is not None or abs(jump_s) > tolerance_s:
            gap = self._judge(jump_s, position)
        self._next_s, self._position, self._lost_s = start_s + length_s, position, None
        self._sound_s += length_s
        return gap

    def _judge(self, jump_s: float, position: int) -> Gap | None:
        track, lost_s = self._track, self._lost_s or 0
        if self._ignored_jump_s and abs(jump_s + self._ignored_jump_s - lost_s) <= JITTER_S:
            # The timestamps are back from an excursion.
            jump_s, self._ignored_jump_s = lost_s, 0.0
        elif jump_s < 0 or not self._is_credible(jump_s, position):
            jump_s, self._ignored_jump_s = lost_s, jump_s - lost_s
        self._allowance_s -= jump_s - lost_s
        if self._lost_s is not None:
            return Gap(jump_s, is_damage=True)
        # Before the first sound, a gap is only the video's head start.
        is_damage = self._sound_s > 0 and (track.has_complained or track.format not in PAUSING_FORMATS)
        return Gap(jump_s, is_damage) if jump_s else None

    def _is_credible(self, jump_s: float, position: int) -> bool:
        track = self._track
        passed_s = self._sound_s * (position - self._position) / self._position if self._position else 0
        if jump_s <= 2 * max(passed_s, self._lost_s or 0):
            return True
        if track.stated_s and self._next_s + jump_s > track.start_s + track.stated_s:
            return False
        return jump_s <= (SPLICE_S if track.format in SPLICED_FORMATS else self._allowance_s + self._sound_s)


class UntimedGaps:
    def __init__(self, track: Track) -> None:
        self._file = track.file
        self._uncounted_bytes = 0
        self._is_searchable = track.format == "aac"
        self._end: int | None = None
        self._sound_bytes = 0
        self._sound_s = 0.0
        self._has_lost = False

    @property
    def ends_in_damage(self) -> bool:
        end = self._end or 0
        return self._has_lost and not self._file.has_tag_at(end) and any(self._file.peek(end, 64))

    def lose(self, packet: av.Packet) -> None:
        self._has_lost = True

    def keep(self, packet: av.Packet, pts: int | None, length_s: float) -> Gap | None:
        """Notes a packet that decoded to `length_s` of sound, and gives the gap before it."""
        start = self._locate(packet)
        end, self._end = self._end, start + packet.size
        self._sound_bytes += packet.size
        self._sound_s += length_s
        self._has_lost = False
        # Files that were joined end to end have tags between them.
        if end is None or start <= end or self._file.has_tag_at(end):
            return None
        return Gap((start - end) * self._sound_s / self._sound_bytes, is_damage=True)

    def _locate(self, packet: av.Packet) -> int:
        """An AAC packet's own position leaves out any bytes that the demuxer has stepped over."""
        start = (packet.pos or 0) + self._uncounted_bytes
        if not self._is_searchable or self._file.peek(start, packet.size) == bytes(packet):
            return start
        found = self._file.find(bytes(packet), start)
        if found is None:
            # Searching to the end again for each packet would take quadratic time.
            self._is_searchable = False
            return start
        self._uncounted_bytes += found - start
        return found


def gap_finder(track: Track) -> TimedGaps | UntimedGaps:
    return UntimedGaps(track) if track.format in UNTIMED_FORMATS else TimedGaps(track)
