// Keyboard shortcuts. index.html lists them for the user.

const REPEATABLE_KEYS = new Set(["arrowleft", "arrowright", "+", "=", "-", "[", "]", "s", "ctrl+z"]);

/** `actions` and `holdActions` map a key to a function. Those of `holdActions` receive whether it is down. */
export function bindShortcuts(actions, holdActions) {
  addEventListener("keydown", (event) => {
    if (event.target.matches("input:not([type=range])") || document.querySelector("dialog[open]")) return;
    const name = getKeyName(event);
    if (!Object.hasOwn(actions, name) && !Object.hasOwn(holdActions, name)) return;
    event.preventDefault();
    holdActions[name]?.(true);
    if (!event.repeat || REPEATABLE_KEYS.has(name)) actions[name]?.();
  });
  addEventListener("keyup", (event) => holdActions[event.key.toLowerCase()]?.(false));
  addEventListener("blur", () => Object.values(holdActions).forEach((action) => action(false)));
}

function getKeyName(event) {
  const key = event.key.toLowerCase();
  if ("[]".includes(key) && !event.metaKey) return key; // many layouts type these with Ctrl+Alt
  if (event.altKey) return `alt+${key}`;
  return event.ctrlKey || event.metaKey ? `ctrl+${event.shiftKey ? "shift+" : ""}${key}` : key;
}
