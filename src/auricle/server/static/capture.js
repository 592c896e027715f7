// Runs on the audio thread: turns the microphone's samples into chunks of 16-bit PCM at the rate asked for.
// Not every browser will connect a microphone to a context of another rate than its own.

class Capture extends AudioWorkletProcessor {
  constructor({ processorOptions: { rate, chunkSamples } }) {
    super();
    this.step = sampleRate / rate;
    this.chunk = new Int16Array(chunkSamples);
    this.filled = this.sum = this.covered = 0;
  }

  /** Each sample out is the mean of the input over its own span of time. */
  process([[samples = []]]) {
    for (const sample of samples) {
      let left = 1;
      while (this.covered + left >= this.step) {
        const share = this.step - this.covered;
        this.emit((this.sum + sample * share) / this.step);
        left -= share;
        this.sum = this.covered = 0;
      }
      this.sum += sample * left;
      this.covered += left;
    }
    return true;
  }

  emit(sample) {
    this.chunk[this.filled++] = Math.max(-1, Math.min(1, sample)) * 32767;
    if (this.filled === this.chunk.length) {
      this.port.postMessage(this.chunk);
      this.filled = 0;
    }
  }
}

registerProcessor("capture", Capture);
