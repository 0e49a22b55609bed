// A canvas to draw on with a mouse, a pen or a finger. It also shows an image that was chosen instead.

export class Pad {
  #canvas;
  #context;
  #holdsImage = false;
  #ink = "#000";
  #paper = "#fff";

  constructor(canvas, onChange) {
    this.#canvas = canvas;
    this.#context = canvas.getContext("2d");
    let last = null;
    const draw = (event) => {
      const box = canvas.getBoundingClientRect();
      const point = [((event.clientX - box.left) * canvas.width) / box.width, ((event.clientY - box.top) * canvas.height) / box.height];
      this.#line(last ?? point, point);
      last = point;
      onChange();
    };
    canvas.addEventListener("pointerdown", (event) => {
      if (!event.isPrimary || event.button || !this.takesDrawing) return;
      if (this.#holdsImage) this.clear();
      canvas.setPointerCapture(event.pointerId);
      draw(event);
    });
    canvas.addEventListener("pointermove", (event) => last && event.isPrimary && draw(event));
    canvas.addEventListener("lostpointercapture", () => (last = null));
  }

  get takesDrawing() {
    return this.#canvas.classList.contains("drawable");
  }

  /** Otherwise a finger scrolls the page, as over any picture. */
  set takesDrawing(isOn) {
    this.#canvas.classList.toggle("drawable", isOn);
  }

  /** Paper like that of the model's training images. */
  setBackground(background) {
    [this.#ink, this.#paper] = background === "black" ? ["#fff", "#000"] : ["#000", "#fff"];
  }

  clear() {
    this.#holdsImage = false;
    this.#context.fillStyle = this.#paper;
    this.#context[this.takesDrawing ? "fillRect" : "clearRect"](0, 0, this.#canvas.width, this.#canvas.height);
  }

  /** The next stroke begins on a clean sheet. */
  show(image) {
    this.clear();
    this.#holdsImage = true;
    if (!image) return;
    const side = this.#canvas.width;
    const scale = side / Math.max(image.width, image.height);
    const [width, height] = [image.width * scale, image.height * scale];
    this.#context.imageSmoothingEnabled = scale < 2;
    this.#context.drawImage(image, (side - width) / 2, (side - height) / 2, width, height);
  }

  /** Unlike this, `toBlob` waits until the browser is idle, which can take a second. */
  base64Png() {
    return this.#canvas.toDataURL("image/png").split(",")[1];
  }

  #line(from, to) {
    Object.assign(this.#context, { strokeStyle: this.#ink, lineWidth: this.#canvas.width / 16, lineCap: "round" });
    this.#context.beginPath();
    this.#context.moveTo(...from);
    this.#context.lineTo(to[0] + 0.01, to[1]); // a line of no length would leave no dot
    this.#context.stroke();
  }
}
