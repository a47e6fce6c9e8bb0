// A user's own bootstrap, over socket pairs. Its ends may be in threads or in processes.
#pragma once

#include <atomic>
#include <memory>
#include <string_view>
#include <vector>

#include <troupe/troupe.hpp>

namespace troupe::test {

class SocketBootstrap final : public Bootstrap {
 public:
  /// One for each process, connected to all the others.
  static std::vector<std::shared_ptr<SocketBootstrap>> mesh(int processes);

  /// Takes over a socket for each process, with -1 for itself.
  explicit SocketBootstrap(std::vector<int> sockets);
  SocketBootstrap(const SocketBootstrap&) = delete;
  SocketBootstrap& operator=(const SocketBootstrap&) = delete;
  ~SocketBootstrap() override;

  int process() const override;
  int process_count() const override { return static_cast<int>(sockets_.size()); }
  void send(int process, std::vector<std::byte> message) override;
  /// It says nothing of a process that has died.
  std::optional<std::vector<std::byte>> receive() override;

  /// From then on, it neither sends nor receives.
  std::atomic<bool> silent{false};

 private:
  std::vector<int> sockets_;
  std::vector<std::string> unsent_, unread_;
};

/// The test program starts a copy of itself with this flag, a back end and a socket.
inline constexpr std::string_view dying_flag = "--die-in-a-collective";
[[noreturn]] void die_in_a_collective(Backend backend, int socket);

}  // namespace troupe::test
