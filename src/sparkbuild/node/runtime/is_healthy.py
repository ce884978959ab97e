"""is_healthy URL: exit with 0 if the server there is ready. A Compose file's health check."""

import ssl
import sys
from urllib.request import HTTPSHandler, ProxyHandler, build_opener

SECONDS = 5


def main(url: str) -> None:
    # Its certificate is for the name that clients use, and we are in its own container.
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified.check_hostname = False
    unverified.verify_mode = ssl.CERT_NONE
    direct = build_opener(ProxyHandler({}), HTTPSHandler(context=unverified))
    try:
        direct.open(f"{url}/health", timeout=SECONDS).close()
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(sys.argv[1])
