"""delay SECONDS PORT ADDRESS...: relay PORT + N to the Nth address's sshd, that late each way.

Not every kernel has netem, so the delay is made here.
"""

import asyncio
import sys
from contextlib import suppress
from functools import partial


async def pass_on(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            loop.call_later(delay, writer.write, data)
    loop.call_later(delay, writer.close)


async def relay(
    address: str, delay: float, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    await asyncio.sleep(2 * delay)  # TCP's own handshake.
    far_reader, far_writer = await asyncio.open_connection(address, 22)
    await asyncio.gather(pass_on(reader, far_writer, delay), pass_on(far_reader, writer, delay))


async def main(delay: str, port: str, *addresses: str) -> None:
    for number, address in enumerate(addresses):
        handler = partial(relay, address, float(delay))
        await asyncio.start_server(handler, "127.0.0.1", int(port) + number)
    print("relaying", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
