"""How a clip falls into frames, rows and attention windows, and how much of it is worked on at once."""

from auricle.models.spec import Window

FRAME_SAMPLES = 400
HOP_SAMPLES = 160
FFT_SAMPLES = 512
WINDOW_ROWS = 500

# The tiles of the three stages. They set the workspace, and are large enough to fill a GPU.
FEATURE_TILE_FRAMES = 4096
SUBSAMPLER_TILE_ROWS = 512
BLOCK_TILE_ROWS = 4096
# A GPU plans an FFT for each number of frames, so that number is rounded up to a multiple of this.
FFT_BATCH_STEP = 256


def frames_in(num_samples: int) -> int:
    """A clip shorter than a frame is padded to one."""
    return max(num_samples - FRAME_SAMPLES, 0) // HOP_SAMPLES + 1


def samples_in(num_frames: int) -> int:
    return (num_frames - 1) * HOP_SAMPLES + FRAME_SAMPLES


def frames_of(window: Window) -> slice:
    first = window.start_sample // HOP_SAMPLES
    return slice(first, first + frames_in(window.stop_sample - window.start_sample))


def cut_windows(
    num_samples: int, frames_per_row: int, position: int = 0, clip_index: int = 0
) -> list[Window]:
    """A row depends on the frames of the row before it, so every window but the first starts a row early.

    Where there are several, the last is padded with rows of zeros that it attends to, as in the references.
    """
    num_frames = frames_in(num_samples)
    num_rows = -(-num_frames // frames_per_row)
    windows = []
    for first in range(0, num_rows, WINDOW_ROWS):
        rows = min(num_rows - first, WINDOW_ROWS)
        start = max(first - 1, 0) * frames_per_row * HOP_SAMPLES
        stop = min(samples_in(min((first + rows) * frames_per_row, num_frames)), num_samples)
        windows.append(Window(start, stop, rows, min(num_rows, WINDOW_ROWS), position + first, clip_index))
    return windows
