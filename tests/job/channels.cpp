// Each message follows its length.
#include "job/channels.hpp"

#include <algorithm>
#include <cstring>

#include <sys/socket.h>
#include <unistd.h>

namespace troupe::test {

std::vector<std::shared_ptr<SocketBootstrap>> SocketBootstrap::mesh(int processes) {
  std::vector sockets(processes, std::vector<int>(processes, -1));
  std::vector<std::shared_ptr<SocketBootstrap>> ends;
  for (int a = 0; a < processes; ++a) {
    for (int b = a + 1; b < processes; ++b) {
      std::array<int, 2> pair{};
      if (socketpair(AF_UNIX, SOCK_STREAM, 0, pair.data()) != 0)
        throw std::runtime_error("socketpair failed");
      sockets[a][b] = pair[0];
      sockets[b][a] = pair[1];
    }
    ends.push_back(std::make_shared<SocketBootstrap>(sockets[a]));
  }
  return ends;
}

SocketBootstrap::SocketBootstrap(std::vector<int> sockets)
    : sockets_(std::move(sockets)), unsent_(sockets_.size()), unread_(sockets_.size()) {}

SocketBootstrap::~SocketBootstrap() {
  for (const int socket : sockets_) {
    if (socket >= 0) close(socket);
  }
}

int SocketBootstrap::process() const {
  return static_cast<int>(std::ranges::find(sockets_, -1) - sockets_.begin());
}

void SocketBootstrap::send(int process, std::vector<std::byte> message) {
  if (silent) return;
  std::string& out = unsent_[process];
  const std::size_t size = message.size();
  if (size != 0)
    out.append(reinterpret_cast<const char*>(&size), sizeof(size))
        .append(reinterpret_cast<const char*>(message.data()), size);
  out.erase(0, std::max<ssize_t>(0, ::send(sockets_[process], out.data(), out.size(),
                                           MSG_DONTWAIT | MSG_NOSIGNAL)));
}

std::optional<std::vector<std::byte>> SocketBootstrap::receive() {
  for (int other = 0; other < process_count() && !silent; ++other) {
    if (sockets_[other] < 0) continue;
    if (!unsent_[other].empty()) send(other, {});
    std::string& in = unread_[other];
    std::array<char, 1 << 16> piece;  // NOLINT(*-member-init)
    for (ssize_t got = 0;
         (got = recv(sockets_[other], piece.data(), piece.size(), MSG_DONTWAIT)) > 0;)
      in.append(piece.data(), got);
    std::size_t size = 0;
    if (in.size() >= sizeof(size)) std::memcpy(&size, in.data(), sizeof(size));
    if (in.size() < sizeof(size) + size) continue;
    const auto* first = reinterpret_cast<const std::byte*>(in.data()) + sizeof(size);
    std::vector<std::byte> message(first, first + size);
    in.erase(0, sizeof(size) + size);
    return message;
  }
  return std::nullopt;
}

}  // namespace troupe::test
