// A computer's camera, shown live in the page. A phone's own camera app does better, and needs no HTTPS.

export class Camera {
  #video;

  constructor(video) {
    this.#video = video;
  }

  static hasOwnApp() {
    return matchMedia("(pointer: coarse)").matches;
  }

  /** Browsers offer a live camera only to HTTPS and localhost. */
  static isPossible() {
    return Camera.hasOwnApp() || Boolean(navigator.mediaDevices);
  }

  get isOn() {
    return !this.#video.hidden;
  }

  async start() {
    const stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
    this.stop();
    this.#video.srcObject = stream;
    await this.#video.play();
    this.#video.hidden = false;
  }

  stop() {
    for (const track of this.#video.srcObject?.getTracks() ?? []) track.stop();
    Object.assign(this.#video, { srcObject: null, hidden: true });
  }

  base64Jpeg() {
    const canvas = Object.assign(document.createElement("canvas"), { width: this.#video.videoWidth, height: this.#video.videoHeight });
    canvas.getContext("2d").drawImage(this.#video, 0, 0);
    return canvas.toDataURL("image/jpeg", 0.92).split(",")[1];
  }
}
