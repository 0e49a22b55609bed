// Draws the tensor that the server made, with its explanation. The page itself never parses or resizes input.

const FOR = "255 106 0";
const AGAINST = "0 140 255";
const FAINT = 0.5; // log-odds; a weaker explanation is not stretched to full colour
const MOST_CHANNELS = 12;

function tint(importance, opacity) {
  const strongest = importance.flat().reduce((most, value) => Math.max(most, Math.abs(value)), FAINT);
  return (value) => `rgb(${value > 0 ? FOR : AGAINST} / ${(opacity * Math.abs(value)) / strongest})`;
}

export function drawImage(canvas, input, importance) {
  const [height, width] = [input[0].length, input[0][0].length];
  const cell = Math.ceil(560 / Math.max(height, width));
  Object.assign(canvas, { width: width * cell, height: height * cell });
  const context = canvas.getContext("2d");
  const colour = importance && tint(importance, 0.7);
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      const pixel = `rgb(${[0, 1, 2].map((channel) => 255 * input[channel % input.length][y][x]).join(" ")})`;
      for (context.fillStyle of colour ? [pixel, colour(importance[y][x])] : [pixel]) {
        context.fillRect(x * cell, y * cell, cell, cell);
      }
    }
  }
}

/** A lane for each channel, on its own scale. */
export function drawSignal(canvas, input, importance, names) {
  const lanes = input.slice(0, MOST_CHANNELS);
  const [width, steps] = [2 * (canvas.clientWidth || 480), input[0].length];
  const lane = Math.max(96, 520 / lanes.length);
  Object.assign(canvas, { width, height: lane * lanes.length });
  const context = canvas.getContext("2d");
  const edge = (step) => Math.round((step * width) / steps);
  const colour = importance && tint(importance, 0.5);
  importance?.forEach((value, step) => {
    context.fillStyle = colour(value);
    context.fillRect(edge(step), 0, edge(step + 1) - edge(step), canvas.height);
  });
  const ink = getComputedStyle(canvas).color;
  Object.assign(context, { strokeStyle: ink, fillStyle: ink, lineWidth: 2.5, lineJoin: "round", font: "21px system-ui" });
  lanes.forEach((values, channel) => {
    const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));
    const y = (value) => lane * (channel + 1) - 8 - ((value - low) / (high - low || 1)) * (lane - 40);
    context.beginPath();
    values.forEach((value, step) => context.lineTo(((step + 0.5) * width) / steps, y(value)));
    context.stroke();
    const range = [low, high].map((value) => Number(value.toPrecision(3))).join(" to ");
    context.fillText(`${names[channel] ?? `channel ${channel}`}: ${range}`, 10, lane * channel + 24);
  });
  return input.length > lanes.length ? `The first ${lanes.length} of ${input.length} channels. ` : "";
}
