// Facts about an overview: the server's reply with an input's `parts`, and the stretches of its `recordings`.

const NAMES = { unfamiliar: "unfamiliar", failed: "failed", unused: "not used" };

export const nameOf = (stretch) => NAMES[stretch.kind] ?? stretch.label;

/** Stretches of one state have the same key. A label may itself be called "failed". */
export const keyOf = (stretch) => `${stretch.kind}:${nameOf(stretch)}`;

export const middleOf = (span) => (span.start + span.end) / 2;

/** A time column's cells stay as they were written. Without one, times are seconds. */
export function whenOf(span, recording) {
  if (!span.start_time) return `steps ${span.start.toLocaleString("en")} to ${(span.end - 1).toLocaleString("en")}`;
  if (recording?.has_time_column === false) return `${seconds(span.start_time)} to ${seconds(span.end_time)} s`;
  const [first, last] = [span.start_time, span.end_time].map(dateAndClock);
  return first.date && first.date === last.date ? `${first.date} ${first.clock} to ${last.clock}` : `${span.start_time} to ${span.end_time}`;
}

export function dateAndClock(time) {
  const [, date = "", clock = time] = time.match(/^(.+)[T ](\d\d?:\d\d.*)$/) ?? [];
  return { date, clock };
}

const seconds = (time) => Number(Number(time).toFixed(3));

export const recordingAt = (overview, part) => overview.recordings.findIndex((recording) => recording.parts.includes(part));

/** The index of the window that is nearest to a step, among those that `fits` if there are any. */
export function windowNear(overview, recording, step, fits = () => true) {
  const fitting = recording.parts.filter((index) => fits(overview.parts[index]));
  const distance = (index) => Math.abs(middleOf(overview.parts[index]) - step);
  return (fitting.length ? fitting : recording.parts).reduce((best, index) => (distance(index) < distance(best) ? index : best));
}

/** The window that best stands for a stretch. */
export function windowOf(overview, recording, stretch) {
  const isLikeIt = (part) => {
    if (stretch.kind === "failed") return part.error;
    return stretch.kind === "unfamiliar" ? part.unfamiliar : part.label === stretch.label && !part.unfamiliar;
  };
  return windowNear(overview, recording, middleOf(stretch), isLikeIt);
}

/** A log opens on a window of its longest state, which says more than the first window does. */
export function firstToShow(overview) {
  const [recording] = overview.recordings;
  const states = recording?.stretches.filter((stretch) => !stretch.reason) ?? [];
  if (overview.parts.length < 2 || !states.length) return overview.parts.findIndex((part) => !part.error);
  return windowOf(overview, recording, states.reduce((a, b) => (b.end - b.start > a.end - a.start ? b : a)));
}

/** Two versions may cut one log into different windows. */
export function nearestPart(overview, other, part) {
  const recording = overview.recordings[recordingAt(other, part)];
  return recording ? windowNear(overview, recording, middleOf(other.parts[part])) : Math.min(part, overview.parts.length - 1);
}

/** The share of the steps, or else of several samples, on which two versions agree. It is null for one sample. */
export function agreement(first, second) {
  if (first.parts.length === 1) return null;
  if (!first.recordings.length || first.recordings.length !== second.recordings.length) {
    const isSame = (part, index) => part.label === second.parts[index]?.label && Boolean(part.unfamiliar) === Boolean(second.parts[index].unfamiliar);
    return first.parts.filter(isSame).length / first.parts.length;
  }
  let [same, all] = [0, 0];
  first.recordings.forEach(({ stretches }, index) => {
    for (const one of stretches.filter((stretch) => !stretch.reason)) {
      for (const other of second.recordings[index].stretches) {
        const shared = other.reason ? 0 : Math.max(0, Math.min(one.end, other.end) - Math.max(one.start, other.start));
        all += shared;
        if (shared && keyOf(one) === keyOf(other)) same += shared;
      }
    }
  });
  return all ? same / all : null;
}
