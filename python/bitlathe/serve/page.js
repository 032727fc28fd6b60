// The chat page. Text enters the document only as text nodes, so markup in an answer is never parsed.
const [model, key, clear, log, error, form, message, send] =
  ["model", "key", "clear", "log", "error", "form", "message", "send"].map((id) => document.getElementById(id));

let messages = [];
let answering = null; // an AbortController, while an answer comes

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key.value) headers.Authorization = `Bearer ${key.value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    key.hidden = false;
    key.focus();
    throw new Error(key.value ? "The API key is wrong." : "This server needs its API key.");
  }
  throw new Error((await response.json()).error.message);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection ended before the answer did.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function paragraph(className, textContent = "") {
  return log.appendChild(Object.assign(document.createElement("p"), { className, textContent }));
}

// Until the usage comes, each chunk counts as a token. A busy server sends several tokens in one.
async function stream(turns, answer, speed) {
  const body = JSON.stringify({ messages: turns, stream: true, stream_options: { include_usage: true } });
  const start = performance.now();
  let first = null, tokens = 0, isCutOff = false;
  for await (const chunk of chunksOf(await call("v1/chat/completions", { method: "POST", body, signal: answering.signal }))) {
    const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    const now = performance.now();
    first ??= now;
    tokens = chunk.usage?.completion_tokens ?? tokens + 1;
    isCutOff ||= chunk.choices[0]?.finish_reason === "length";
    answer.append(chunk.choices[0]?.delta.content ?? "");
    const rate = now > first && tokens > 1 ? ` at ${((tokens - 1) * 1000 / (now - first)).toFixed(1)} tokens/s` : "";
    speed.textContent = `${tokens} tokens${rate}; the first after ${((first - start) / 1000).toFixed(2)} s` +
      (isCutOff ? "; cut off by the context" : "");
    if (follows) log.scrollTop = log.scrollHeight;
  }
}

// An answer that is stopped is kept as far as it came. If none came, the message goes back to its box.
async function ask(content) {
  const history = messages, question = { role: "user", content };
  const shown = [paragraph("user", content), paragraph("assistant"), paragraph("speed")];
  const [, answer, speed] = shown;
  log.scrollTop = log.scrollHeight;
  answering = new AbortController();
  send.textContent = "Stop";
  message.value = error.textContent = "";
  try {
    await stream([...history, question], answer, speed);
  } catch (failure) {
    if (failure.name !== "AbortError") error.textContent = failure.message;
  }
  if (speed.textContent) {
    history.push(question, { role: "assistant", content: answer.textContent });
  } else {
    shown.forEach((element) => element.remove());
    message.value ||= content;
  }
  answering = null;
  send.textContent = "Send";
}

async function showModel() {
  try {
    model.textContent = (await (await call("v1/models")).json()).data[0].id;
    error.textContent = "";
  } catch (failure) {
    error.textContent = failure.message;
  }
}

form.onsubmit = (event) => {
  event.preventDefault();
  if (answering) answering.abort();
  else if (message.value.trim()) ask(message.value);
};
message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!answering) form.requestSubmit();
};
clear.onclick = () => {
  answering?.abort();
  messages = [];
  log.replaceChildren();
};
key.onchange = showModel;
showModel();
