// Preloaded into the server. torch's TCPStore and Ray listen on every interface, whatever they are
// told, and neither asks who is calling. This moves such listeners to SPARKBUILD_BIND_ADDRESS.
// The API's port, SPARKBUILD_API_PORT, stays where --host put it.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct in_addr own;
static in_port_t api_port;

// Read once: setproctitle later overwrites the environment.
__attribute__((constructor)) static void read_settings(void) {
  const char *address = getenv("SPARKBUILD_BIND_ADDRESS"), *port = getenv("SPARKBUILD_API_PORT");
  if (!address || inet_pton(AF_INET, address, &own) != 1) own.s_addr = htonl(INADDR_LOOPBACK);
  if (port) api_port = htons(atoi(port));
}

static int option(int fd, int level, int name) {
  int value = 0;
  socklen_t size = sizeof value;
  getsockopt(fd, level, name, &value, &size);
  return value;
}

static int is_internal(int fd, in_port_t port) {
  return (!port || port != api_port) && option(fd, SOL_SOCKET, SO_TYPE) == SOCK_STREAM;
}

int bind(int fd, __CONST_SOCKADDR_ARG asked, socklen_t size) {
  const struct sockaddr *address = asked.__sockaddr__;
  struct sockaddr_in v4;
  struct sockaddr_in6 v6;
  if (address && size >= sizeof v4 && address->sa_family == AF_INET) {
    memcpy(&v4, address, sizeof v4);
    if (v4.sin_addr.s_addr == INADDR_ANY && is_internal(fd, v4.sin_port)) v4.sin_addr = own;
    return syscall(SYS_bind, fd, &v4, sizeof v4);
  }
  if (address && size >= sizeof v6 && address->sa_family == AF_INET6) {
    memcpy(&v6, address, sizeof v6);
    uint32_t *words = v6.sin6_addr.s6_addr32;
    int any = IN6_IS_ADDR_UNSPECIFIED(&v6.sin6_addr) ||
              (IN6_IS_ADDR_V4MAPPED(&v6.sin6_addr) && words[3] == INADDR_ANY);
    if (any && is_internal(fd, v6.sin6_port)) {
      if (option(fd, IPPROTO_IPV6, IPV6_V6ONLY)) {
        v6.sin6_addr = in6addr_loopback;
      } else {
        words[2] = htonl(0xffff);
        words[3] = own.s_addr;
      }
    }
    return syscall(SYS_bind, fd, &v6, sizeof v6);
  }
  return syscall(SYS_bind, fd, address, size);
}
