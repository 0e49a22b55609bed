// Plays a sound file and draws its spectrogram. The browser decodes it for this alone; the server gets the file as it is.

const FRAME = 512; // steps in each column's transform
const RANGE = 70; // decibels from the loudest colour to the background
const LARGEST_BYTES = 50_000_000;
const [WIDTH, HEIGHT, LEFT, BOTTOM] = [720, 360, 104, 36];

export class Sound {
  constructor(player, canvas) {
    Object.assign(this, { player, canvas });
  }

  /** Resolves to nothing for a file that is no sound. */
  static async decode(bytes, rate) {
    if (bytes.length > LARGEST_BYTES) return null;
    const context = new OfflineAudioContext(1, 1, Math.min(96_000, Math.max(8000, rate ?? 16_000)));
    return context.decodeAudioData(bytes.slice().buffer).catch(() => null);
  }

  show(bytes, decoded) {
    this.player.pause();
    URL.revokeObjectURL(this.player.src);
    this.player.parentElement.hidden = !decoded;
    if (!decoded) return;
    this.player.src = URL.createObjectURL(new Blob([bytes]));
    drawSpectrogram(this.canvas, decoded);
  }
}

function drawSpectrogram(canvas, decoded) {
  const channels = Array.from({ length: decoded.numberOfChannels }, (_, channel) => decoded.getChannelData(channel));
  const [width, height] = [WIDTH - LEFT, HEIGHT - BOTTOM];
  const columns = Array.from({ length: width }, (_, x) => decibels(channels, Math.round((x * decoded.length) / width)));
  const loudest = Math.max(...columns.map((column) => Math.max(...column)));
  const picture = new ImageData(width, height);
  columns.forEach((column, x) => {
    for (let y = 0; y < height; y++) {
      const level = Math.max(0, 1 - (loudest - column[Math.floor(((height - 1 - y) * column.length) / height)]) / RANGE);
      picture.data.set([20 + 400 * level * level, 16 + 235 * level ** 3, 50 + 330 * level * (1 - level), 255], 4 * (y * width + x));
    }
  });
  Object.assign(canvas, { width: WIDTH, height: HEIGHT });
  const context = canvas.getContext("2d");
  context.putImageData(picture, LEFT, 0);
  Object.assign(context, { fillStyle: "#7b8698", font: "26px system-ui" });
  context.fillText("0 s", LEFT, HEIGHT - 6);
  context.textAlign = "right";
  context.fillText(`${Number(decoded.duration.toPrecision(3))} s`, WIDTH, HEIGHT - 6);
  context.fillText(`${Number((decoded.sampleRate / 2000).toPrecision(2))} kHz`, LEFT - 8, 24);
  context.fillText("0", LEFT - 8, height);
}

/** The power at each frequency around one step, under a Hann window. */
function decibels(channels, centre) {
  const frame = Array.from({ length: FRAME }, (_, step) => {
    const value = channels.reduce((sum, channel) => sum + (channel[centre - FRAME / 2 + step] ?? 0), 0);
    return [value * Math.sin((Math.PI * step) / FRAME) ** 2, 0];
  });
  return fourier(frame).slice(0, FRAME / 2).map(([real, imaginary]) => 10 * Math.log10(real ** 2 + imaginary ** 2 + 1e-12));
}

function fourier(values) {
  if (values.length === 1) return values;
  const [even, odd] = [0, 1].map((parity) => fourier(values.filter((_, index) => index % 2 === parity)));
  const turned = odd.map(([real, imaginary], index) => {
    const angle = (-2 * Math.PI * index) / values.length;
    return [real * Math.cos(angle) - imaginary * Math.sin(angle), real * Math.sin(angle) + imaginary * Math.cos(angle)];
  });
  return [1, -1].flatMap((sign) => even.map(([real, imaginary], index) => [real + sign * turned[index][0], imaginary + sign * turned[index][1]]));
}
