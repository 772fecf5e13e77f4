// Box geometry in image pixels. A box rotates about its centre, by `angle` degrees counter-clockwise.

export const MIN_SIDE = 2; // pixels; the server refuses thinner boxes

export const clampValue = (value, low, high) => Math.min(Math.max(value, low), high);
export const getCentre = (box) => ({ x: box.x + box.w / 2, y: box.y + box.h / 2 });
export const isSuggestion = (box) => "margin" in box;

/** The server identifies a box by its value. */
export const getBoxKey = (box) =>
  box && JSON.stringify([box.x, box.y, box.w, box.h, box.angle, box.label, box.is_ignored, isSuggestion(box)]);

/** Return `box` as the server stores it: rounded to two decimals, and no longer a suggestion. */
export function normaliseBox(box) {
  const [x, y, w, h] = [box.x, box.y, box.w, box.h].map((value) => Math.round(100 * value) / 100);
  return { x, y, w, h, angle: box.angle, label: box.label, is_ignored: Boolean(box.is_ignored) };
}

function rotateVector(x, y, degrees) {
  const cos = Math.cos((degrees * Math.PI) / 180);
  const sin = Math.sin((degrees * Math.PI) / 180);
  return { x: x * cos + y * sin, y: y * cos - x * sin };
}

/** Return `point` relative to the centre of `box`, along its sides. */
export function convertToBoxFrame(box, point) {
  const centre = getCentre(box);
  return rotateVector(point.x - centre.x, point.y - centre.y, -box.angle);
}

export function containsPoint(box, point, tolerance) {
  const { x, y } = convertToBoxFrame(box, point);
  return Math.abs(x) <= box.w / 2 + tolerance && Math.abs(y) <= box.h / 2 + tolerance;
}

export function clampPoint(point, size) {
  return { x: clampValue(point.x, 0, size.width), y: clampValue(point.y, 0, size.height) };
}

export function createBox(first, second, label) {
  const [x, y] = [Math.min(first.x, second.x), Math.min(first.y, second.y)];
  return { x, y, w: Math.abs(first.x - second.x), h: Math.abs(first.y - second.y), angle: 0, label };
}

/** An upright box stops at the border, unless it already overhangs. A rotated one keeps its centre inside. */
export function moveBox(box, dx, dy, size) {
  const moveSide = (start, side, offset, limit) =>
    box.angle
      ? clampValue(start + offset, -side / 2, limit - side / 2)
      : clampValue(start + offset, Math.min(start, 0), Math.max(start, limit - side));
  return { ...box, x: moveSide(box.x, box.w, dx, size.width), y: moveSide(box.y, box.h, dy, size.height) };
}

/** Drag the sides that `handle` names to `point`. Its x and y are -1, 0 or 1. */
export function resizeBox(box, handle, point) {
  const local = convertToBoxFrame(box, point);
  const w = handle.x ? Math.max(handle.x * local.x + box.w / 2, MIN_SIDE) : box.w;
  const h = handle.y ? Math.max(handle.y * local.y + box.h / 2, MIN_SIDE) : box.h;
  const shift = rotateVector((handle.x * (w - box.w)) / 2, (handle.y * (h - box.h)) / 2, box.angle);
  const centre = getCentre(box);
  return { ...box, x: centre.x + shift.x - w / 2, y: centre.y + shift.y - h / 2, w, h };
}

/** Rotate `box` so that its top faces `point`. It snaps to upright within `snapAngle` degrees. */
export function rotateBox(box, point, snapAngle = 3) {
  const centre = getCentre(box);
  const angle = Math.round((Math.atan2(centre.x - point.x, centre.y - point.y) * 180) / Math.PI);
  return { ...box, angle: Math.abs(angle) <= snapAngle ? 0 : angle };
}
