// An audio worklet that posts its mono input as blocks of 16-bit samples.

const BLOCK_LENGTH = 4096;

registerProcessor("capture", class extends AudioWorkletProcessor {
  #block = new Int16Array(BLOCK_LENGTH);
  #length = 0;

  process([[samples = []]]) {
    for (const sample of samples) {
      this.#block[this.#length++] = Math.max(-32768, Math.min(32767, Math.round(sample * 32768)));
      if (this.#length === BLOCK_LENGTH) {
        this.port.postMessage(this.#block);
        this.#length = 0;
      }
    }
    return true;
  }
});
