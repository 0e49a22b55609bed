// The panel that takes a drawing, a photo, a file or typed numbers.
// An input is { name, bytes, isOnDisk }. Its bytes are read once, so a file that changes on disk changes nothing here.

import { $, counted, element } from "../dom.js";
import { Camera } from "./camera.js";
import { isImage } from "./card.js";
import { Pad } from "./pad.js";
import { Sound } from "./sound.js";

const PAUSE_MILLISECONDS = 70; // A pen or a typist that rests this long gets an answer.
const EDITABLE_BYTES = 200_000;
const QUOTED_BYTES = 4000; // of a file that is too large to edit
const LOWEST_SOUND_RATE = 4000;
const LARGEST_SKETCH = 64; // A grey model of a larger side probably takes photos.

const fromBase64 = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
const fromText = (name, text) => ({ name, bytes: new TextEncoder().encode(text) });

export class InputPanel {
  #card = null;
  #changes = 0; // A step that takes time gives up if this has moved on.
  #listener;
  #pad = new Pad($("pad"), () => this.#afterPause(() => this.#drawing()));
  #camera = new Camera($("viewfinder"));
  #sound = new Sound($("player"), $("spectrogram"));

  /** The listener hears `onChanging` at once, and then `onReady` with the input or null, or else `onProblem`. */
  constructor(listener) {
    this.#listener = listener;
    $("signal").addEventListener("input", () => this.#afterPause(() => this.#typed()));
    $("choose").addEventListener("click", () => $("file").click());
    $("pad").addEventListener("click", () => this.#pad.takesDrawing || $("file").click());
    $("draw").addEventListener("click", () => this.#startDrawing());
    $("clear").addEventListener("click", () => this.#show(null));
    $("camera").addEventListener("click", () => this.#useCamera());
    for (const chooser of [$("file"), $("capture")]) {
      chooser.addEventListener("change", () => {
        this.#takeFiles([...chooser.files], chooser === $("file"));
        chooser.value = "";
      });
    }
    addEventListener("paste", ({ clipboardData: { files, types } }) => {
      // A spreadsheet copies its cells both as text and as a picture.
      if (this.#card && (isImage(this.#card) || !types.includes("text/plain"))) this.#takeFiles([...files], false);
    });
    for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, (event) => this.#onDrag(event));
  }

  /** `input` is undefined for a model that has not been opened before, which starts on a sample. */
  open(card, input) {
    this.#card = card;
    const { shape, handwriting, background, rate } = card.input;
    const isSketch = handwriting || (shape[0] === 1 && Math.max(...shape) <= LARGEST_SKETCH);
    this.#pad.setBackground(background);
    this.#setDrawing(isImage(card) && isSketch);
    $("camera").hidden = !isImage(card) || !Camera.isPossible();
    if (!isImage(card)) {
      const takesSound = rate >= LOWEST_SOUND_RATE;
      $("invitation").textContent = takesSound ? "Drop a sound or a recording" : "Drop or paste a recording";
      const files = takesSound ? "a WAV, MP3, FLAC, Ogg, .mat or CSV file" : "a CSV, JSON, .mat or .npy file";
      $("signal").placeholder = `Drop ${files} here, or paste numbers.\n\n${card.takes}`;
    }
    const samples = card.examples.map(sampleOf);
    $("examples").replaceChildren(...samples.map((sample) => this.#sampleButton(sample)));
    $("examples").parentElement.hidden = !samples.length;
    $("own-files").replaceChildren();
    this.#show(input === undefined ? (samples[0] ?? null) : input);
  }

  /** Take nothing until a model is open again. */
  suspend() {
    this.#card = null;
    this.#changes++;
    this.#stopCamera();
  }

  #begin() {
    const change = ++this.#changes;
    this.#listener.onChanging();
    return () => change === this.#changes;
  }

  #afterPause(read) {
    const isLatest = this.#begin();
    this.#describe("");
    $("pad-prompt").hidden = true;
    setTimeout(() => isLatest() && this.#listener.onReady(read()), PAUSE_MILLISECONDS);
  }

  #drawing() {
    return { name: "drawing.png", bytes: fromBase64(this.#pad.base64Png()) };
  }

  #typed() {
    const text = $("signal").value;
    return text.trim() ? fromText(/^\s*[[{]/.test(text) ? "signal.json" : "signal.csv", text) : null;
  }

  #setDrawing(isOn) {
    this.#pad.takesDrawing = isOn;
    $("draw").hidden = isOn || !isImage(this.#card);
    $("invitation").textContent = isOn ? "Draw here, or drop an image" : "Drop, paste or take a photo";
    $("pad-prompt").textContent = isOn ? "Draw here" : "Choose a photo";
  }

  #startDrawing() {
    this.#setDrawing(true);
    this.#show(null);
  }

  #sampleButton(sample) {
    const face = isImage(this.#card) ? element("img", { src: URL.createObjectURL(new Blob([sample.bytes])), alt: sample.label }) : sample.label;
    return element("button", { title: sample.label, onclick: () => this.#choose(sample) }, face);
  }

  #onDrag(event) {
    const { types, files, items } = event.dataTransfer;
    if (!types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", event.type === "dragover");
    if (event.type !== "drop" || !this.#card) return;
    const folder = [...items].map((item) => item.webkitGetAsEntry()).find((entry) => entry?.isDirectory);
    if (folder) this.#refuse(`${folder.name} is a folder. Drop the files in it, or give it to convserve score.`);
    else this.#takeFiles([...files], true);
  }

  /** Of several files the first is shown, and each gets a button. */
  #takeFiles(files, areOnDisk) {
    if (!files.length || !this.#card) return;
    const button = (file) => element("button", { onclick: () => this.#takeFile(file, areOnDisk) }, file.name);
    $("own-files").replaceChildren(...(files.length > 1 ? files.map(button) : []));
    this.#takeFile(files[0], areOnDisk);
  }

  async #takeFile(file, isOnDisk) {
    const isLatest = this.#begin();
    if (file.size > this.#card.most_bytes) {
      const sizes = `${counted(file.size, "byte")}, and the server takes up to ${counted(this.#card.most_bytes, "byte")}`;
      return this.#refuse(`${file.name} has ${sizes}. Give it to convserve score, which takes any size.`);
    }
    const content = await file.arrayBuffer().catch(() => null);
    if (!isLatest()) return;
    if (content) this.#choose({ name: file.name, bytes: new Uint8Array(content), isOnDisk });
    else this.#refuse(`${file.name} cannot be read. It was changed or moved after you chose it, so choose it again.`);
  }

  async #choose(input) {
    await this.#show(input);
    document.querySelector("#timeline:not([hidden]), .answer").scrollIntoView({ block: "nearest", behavior: "smooth" });
  }

  #refuse(message) {
    this.#changes++;
    this.#preview(null, null);
    this.#listener.onProblem(message);
  }

  async #show(input) {
    const isLatest = this.#begin();
    const decoded = input && (await this.#decode(input.bytes));
    if (!isLatest()) return;
    this.#preview(input, decoded);
    this.#listener.onReady(input);
  }

  /** This is only for the eye and the ear: the server reads formats that a browser cannot. */
  #decode(bytes) {
    if (isImage(this.#card)) return createImageBitmap(new Blob([bytes])).catch(() => null);
    return isBinary(bytes) ? Sound.decode(bytes, this.#card.input.rate) : null;
  }

  #preview(input, decoded) {
    const takesImages = isImage(this.#card);
    const notes = [input?.isOnDisk ? input.name : "", input?.label ? `A training sample of ${input.label}.` : ""];
    this.#stopCamera();
    $("stage").hidden = !takesImages;
    $("signal").hidden = takesImages || Boolean(decoded);
    $("pad-prompt").hidden = Boolean(input);
    this.#sound.show(input?.bytes, takesImages ? null : decoded);
    if (!takesImages) notes.push(decoded ? "" : this.#showText(input?.bytes ?? new Uint8Array()));
    else if (!input) this.#pad.clear();
    else {
      this.#pad.show(decoded);
      if (!decoded) notes.push("This browser cannot show it.");
    }
    this.#describe(notes.filter(Boolean).join(" · "));
  }

  /** Returns a note if the box does not hold the whole input. It is then locked, so that no key discards the rest. */
  #showText(bytes) {
    const isWhole = !isBinary(bytes) && bytes.length <= EDITABLE_BYTES;
    const text = isBinary(bytes) ? "" : new TextDecoder().decode(isWhole ? bytes : bytes.subarray(0, QUOTED_BYTES));
    Object.assign($("signal"), { value: text, readOnly: !isWhole, scrollTop: 0 });
    if (isWhole) return "";
    return `${counted(bytes.length, "byte")}${text ? ", of which this is the start" : ""}. Clear it to type.`;
  }

  #describe(text) {
    $("file-name").textContent = text;
  }

  /** The first press opens the camera, and the second takes the photo. */
  async #useCamera() {
    if (Camera.hasOwnApp()) return $("capture").click();
    if (this.#camera.isOn) return this.#choose({ name: "photo.jpg", bytes: fromBase64(this.#camera.base64Jpeg()) });
    await this.#show(null);
    const change = this.#changes;
    try {
      await this.#camera.start();
    } catch (error) {
      if (change === this.#changes) this.#refuse(`The camera cannot be used (${error.message}).`);
      return;
    }
    if (change === this.#changes) $("camera").textContent = "Take the photo";
    else this.#stopCamera();
  }

  #stopCamera() {
    this.#camera.stop();
    $("camera").textContent = "Camera";
  }
}

const isBinary = (bytes) => bytes.subarray(0, EDITABLE_BYTES).includes(0);

function sampleOf({ label, png, signal }) {
  return { label, ...(png ? { name: "sample.png", bytes: fromBase64(png) } : fromText("sample.json", JSON.stringify(signal))) };
}
