// Writing: a draft for each conversation, and messages from the moment they are sent until their run takes them.
// Drafts and unconfirmed messages are kept for the tab, so they survive a reload.

import { conversationPath, newId, post } from "./api.js";
import { abortTask } from "./commands.js";
import { button, byId, element, row } from "./dom.js";
import { drawNow, refresh } from "./loop.js";

const OUTBOX = `perdure-outbox:${location.pathname}`;
const UNCONFIRMED = "Not confirmed. Sending it again can't double it.";
const box = byId("message");
const draftKey = (id) => `perdure-draft:${location.pathname}:${id}`;

const unconfirmed = (sent) => ({ ...sent, mayBeStored: true, fault: UNCONFIRMED });
// Each is { conversation, content, request_id }, and then gets a `submission` or a `fault`.
let outbox = JSON.parse(sessionStorage.getItem(OUTBOX) ?? "[]").map(unconfirmed);
// One at a time, so that they arrive in order.
let sending = Promise.resolve();

function keep(key, text) {
  try {
    if (text) sessionStorage.setItem(key, text);
    else sessionStorage.removeItem(key);
  } catch {
    // Too long for the browser to keep. It can still be sent.
  }
}

function setOutbox(messages) {
  outbox = messages;
  keep(OUTBOX, JSON.stringify(outbox.filter((sent) => !sent.submission)));
}

function setDraft(id, text) {
  box.value = text;
  keep(draftKey(id), text);
}

function deliver(sent) {
  sent.fault = null;
  sending = sending.then(async () => {
    const { conversation, content, request_id } = sent;
    try {
      sent.submission = (await post(conversationPath(conversation, "messages"), { content, request_id })).submission_id;
    } catch (error) {
      // A server that fails, or a proxy that gives up on it, doesn't know whether the message is stored.
      // Nor does the refusal of a later try say anything of that one.
      sent.mayBeStored ||= !(error.status < 500);
      sent.fault = error.status ? `${sent.mayBeStored ? UNCONFIRMED : "Not sent."} ${error.message}` : UNCONFIRMED;
    }
    setOutbox(outbox);
    drawNow();
    refresh();
  });
  drawNow();
}

// Give the box to a conversation. `onSend` is called with each message.
export function compose(id, onSend) {
  box.value = sessionStorage.getItem(draftKey(id)) ?? "";
  box.oninput = () => keep(draftKey(id), box.value);
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (!box.value.trim()) return;
    const sent = { conversation: id, content: box.value, request_id: newId() };
    setOutbox([...outbox, sent]);
    setDraft(id, "");
    deliver(sent);
    onSend();
  };
}

box.onkeydown = (event) => {
  // A phone's keyboard has no Shift and Enter, so there Enter starts a line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};

const item = (text, status, ...buttons) =>
  element("li.queued", element("p.text", text), element("p.status", element("span", status), buttons));

export function queueRows(chat) {
  const begun = new Set(chat.entries.map(({ run_id }) => run_id));
  const inputs = chat.work.roots().filter(({ kind }) => kind === "perdure.run");
  const known = new Set(inputs.map(({ request_id }) => request_id));
  const arrived = (sent) =>
    sent.conversation === chat.id && (known.has(sent.request_id) || (sent.submission && begun.has(sent.submission)));
  if (outbox.some(arrived)) setOutbox(outbox.filter((sent) => !arrived(sent)));

  const queued = inputs.filter(({ live, text, id }) => live && text && !begun.has(id));
  const stored = queued.map(({ id, text, state }) =>
    row(id, state, () =>
      item(
        text,
        state === "stalled" ? "Held" : "Queued",
        button("Withdraw", () => abortTask(id), "effect.link"),
      ),
    ),
  );
  const unstored = outbox
    .filter(({ conversation }) => conversation === chat.id)
    .map((sent) => {
      const edit = () => {
        setOutbox(outbox.filter((other) => other !== sent));
        setDraft(chat.id, [sent.content, box.value].filter(Boolean).join("\n\n"));
        drawNow();
        box.focus();
      };
      const choices = () =>
        sent.fault && [button("Send again", () => deliver(sent), "effect.link"), button("Edit", edit, "link")];
      return row(sent.request_id, [sent.fault, sent.submission], () =>
        item(sent.content, sent.fault ?? (sent.submission ? "Sent" : "Sending…"), choices()),
      );
    });
  return [...stored, ...unstored];
}
