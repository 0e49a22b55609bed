// A prediction as commands to copy. A file's name stays text in both, and the key stays out of both.

const forShell = (text) => (/^[\w./:=@%+,-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

export function curl(url, file, needsKey) {
  const key = needsKey ? ' -H "Authorization: Bearer $CONVSERVE_API_KEY"' : "";
  const literal = /[[\]{}]/.test(url + file) ? " --globoff" : "";
  return `curl${literal}${key} ${forShell(url)} -T ${forShell(/^[-.]/.test(file) ? `./${file}` : file)}`;
}

export function python(url, file, needsKey) {
  const headers = needsKey ? ', headers={"Authorization": "Bearer " + os.environ["CONVSERVE_API_KEY"]}' : "";
  return [
    needsKey ? "import os, requests" : "import requests",
    `with open(${JSON.stringify(file)}, "rb") as file:`,
    `    print(requests.post(${JSON.stringify(url)}, data=file${headers}).json())`,
  ].join("\n");
}
