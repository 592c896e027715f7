"""faster-whisper int8 in a process of its own: `python -m auricle.bench.peer FOLDER THREADS`.

Each line of input, the JSON of [path, language, batched], is answered by the JSON of its segments' texts,
one to a line as they are ready, and then `null`.
"""

import json
import sys
from pathlib import Path

import numpy as np

from auricle.audio import SAMPLE_RATE
from auricle.bench.speech import read_pcm

BATCH_SIZE = 8


def main(folder: str, threads: int) -> None:
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    model = WhisperModel(folder, device="cpu", compute_type="int8", cpu_threads=threads)
    for line in sys.stdin:
        path, language, batched = json.loads(line)
        # Its own reader passes an option that PyAV 19 no longer has.
        audio = read_pcm(Path(path), SAMPLE_RATE) / np.float32(2**15)
        # Greedy, and with none of its slow retries at higher temperatures.
        settings = {"language": language, "beam_size": 1, "temperature": 0}
        if batched:
            segments, _ = BatchedInferencePipeline(model).transcribe(audio, batch_size=BATCH_SIZE, **settings)
        else:
            segments, _ = model.transcribe(audio, **settings)
        for segment in segments:
            print(json.dumps(segment.text), flush=True)
        print("null", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
