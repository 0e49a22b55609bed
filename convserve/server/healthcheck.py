"""A container's health check, since the image has no curl: python3 -m convserve.server.healthcheck [PATH]"""

import http.client
import os
import ssl
import sys

if __name__ == "__main__":
    host = os.environ.get("CONVSERVE_HOST") or "127.0.0.1"
    host = {"0.0.0.0": "127.0.0.1", "::": "127.0.0.1"}.get(host, host)
    port = int(os.environ.get("CONVSERVE_PORT") or 8080)
    client = http.client.HTTPConnection(host, port, timeout=3)
    if os.environ.get("CONVSERVE_TLS_CERT"):
        # The certificate names the public host, and this call sends nothing secret.
        client = http.client.HTTPSConnection(host, port, timeout=3, context=ssl._create_unverified_context())
    try:
        client.request("GET", sys.argv[1] if len(sys.argv) > 1 else "/v2/health/ready")
        sys.exit(client.getresponse().status != 200)
    except OSError as error:
        sys.exit(str(error))
