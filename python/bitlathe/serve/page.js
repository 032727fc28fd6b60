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
// Text is shown once a frame: a layout for each chunk would freeze the page under a fast model.
async function stream(turns, reasoning, answer, speed) {
  const body = JSON.stringify({ messages: turns, stream: true, stream_options: { include_usage: true } });
  const start = performance.now();
  let first = null, latest = null, tokens = 0, isCutOff = false, thought = "", said = "", frame = null;

  function show() {
    const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    reasoning.append(thought);
    answer.append(said);
    [thought, said, frame] = ["", "", null];
    const rate = latest > first && tokens > 1 ? ` at ${((tokens - 1) * 1000 / (latest - first)).toFixed(1)} tokens/s` : "";
    speed.textContent = `${tokens} tokens${rate}; the first after ${((first - start) / 1000).toFixed(2)} s` +
      (isCutOff ? "; cut off by the context" : "");
    if (follows) log.scrollTop = log.scrollHeight;
  }

  try {
    for await (const chunk of chunksOf(await call("v1/chat/completions", { method: "POST", body, signal: answering.signal }))) {
      latest = performance.now();
      first ??= latest;
      tokens = chunk.usage?.completion_tokens ?? tokens + 1;
      isCutOff ||= chunk.choices[0]?.finish_reason === "length";
      thought += chunk.choices[0]?.delta.reasoning_content ?? "";
      said += chunk.choices[0]?.delta.content ?? "";
      frame ??= requestAnimationFrame(show);
    }
  } finally {
    cancelAnimationFrame(frame);
    if (first !== null) show();
  }
}

// An answer that is stopped is kept as far as it came. If none came, the message goes back to its box.
async function ask(content) {
  const history = messages, question = { role: "user", content };
  const shown = [paragraph("user", content), paragraph("reasoning"), paragraph("assistant"), paragraph("speed")];
  const [, reasoning, answer, speed] = shown;
  log.scrollTop = log.scrollHeight;
  answering = new AbortController();
  send.textContent = "Stop";
  message.value = error.textContent = "";
  try {
    await stream([...history, question], reasoning, answer, speed);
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
