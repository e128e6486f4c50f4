// Conversations stay in the browser's IndexedDB, which has room for their images. Each has an `id`, the time that it
// was `changed`, and `messages`.

const outcome = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });

let opened;

async function inStore(mode, act) {
  opened ??= outcome(
    Object.assign(indexedDB.open("yoke", 1), {
      onupgradeneeded: ({ target }) => target.result.createObjectStore("conversations", { keyPath: "id" }),
    }),
  );
  const transaction = (await opened).transaction("conversations", mode);
  const request = act(transaction.objectStore("conversations"));
  await outcome(transaction);
  return request.result;
}

export const newConversation = () => ({ id: crypto.getRandomValues(new Uint32Array(3)).join("-"), messages: [] });

export const removeConversation = (id) => inStore("readwrite", (store) => store.delete(id));

// If another tab has changed it meanwhile, this one's version becomes a conversation of its own.
export const saveConversation = (conversation) =>
  inStore("readwrite", (store) => {
    const request = store.get(conversation.id);
    request.onsuccess = () => {
      if (request.result && request.result.changed !== conversation.changed) conversation.id = newConversation().id;
      store.put(Object.assign(conversation, { changed: Date.now() }));
    };
    return request;
  });

// The latest first.
export const allConversations = async () =>
  (await inStore("readonly", (store) => store.getAll())).sort((a, b) => b.changed - a.changed);
