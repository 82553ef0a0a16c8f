// The reports in this browser's IndexedDB. Keys sort from the oldest to the newest.

const STORE_NAME = "reports";
let databasePromise;

function openDatabase() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("thinkomni", 1);
    request.onupgradeneeded = () => request.result.createObjectStore(STORE_NAME);
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** Resolve when the transaction commits, because a quota error occurs after the request has succeeded. */
async function runTransaction(mode, createRequest) {
  const transaction = (await (databasePromise ??= openDatabase())).transaction(STORE_NAME, mode);
  const request = createRequest(transaction.objectStore(STORE_NAME));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/** Return a key for the file at `index` of a batch. The random part keeps keys from different tabs unique. */
export const createKey = (batchTime, index) => [batchTime, -index, Math.random()];
export const listKeys = () => runTransaction("readonly", (store) => store.getAllKeys());
export const readReport = (key) => runTransaction("readonly", (store) => store.get(key));
export const writeReport = (key, report) => runTransaction("readwrite", (store) => store.put(report, key));
export const deleteReport = (key) => runTransaction("readwrite", (store) => store.delete(key));
export const deleteAllReports = () => runTransaction("readwrite", (store) => store.clear());
