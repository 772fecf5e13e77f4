// Requests to the server. URLs are relative, so they inherit the token in the page's path.

const STOPPED_MESSAGE =
  "haar label has stopped, so no further change can be saved. Start it again, and open the new address.";

/** GET `path`, or POST `body` to it. Rejects with the server's message. */
export async function requestJson(path, body) {
  const options = body && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await fetch(`api/${path}`, options).catch(() => null);
  if (!response || response.status === 403) throw new Error(STOPPED_MESSAGE);
  const content = await response.json().catch(() => ({ error: response.statusText }));
  if (!response.ok) throw new Error(content.error);
  return content;
}
