// A browser starts no worker from a file, so in a site that is opened as a folder the search runs
// in a hidden frame. Material's offline plugin fetches a script for that from the network, unless
// a polyfill has "iframe-worker" in its name.
if (location.protocol === "file:") {
  window.Worker = class extends EventTarget {
    #frame = document.createElement("iframe");
    #loaded = new Promise((resolve) => this.#frame.addEventListener("load", resolve));

    constructor(url) {
      super();
      this.#frame.style.display = "none";
      this.#frame.srcdoc = `
        <script>postMessage = (data) => parent.postMessage(data, "*")</script>
        <script src="${new URL(url, location.href)}"></script>`;
      window.addEventListener("message", ({ source, data }) => {
        if (source === this.#frame.contentWindow) {
          this.dispatchEvent(new MessageEvent("message", { data }));
        }
      });
      document.body.append(this.#frame);
    }

    async postMessage(data) {
      await this.#loaded;
      this.#frame.contentWindow.dispatchEvent(new MessageEvent("message", { data }));
    }
  };
}
