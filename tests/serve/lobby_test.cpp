// A lobby admits as many as it has seats, keeps their order, and loses none.
#include "serve/lobby.hpp"

#include <numeric>

#include "support/fixture.hpp"

namespace troupe::test {
namespace {

class Lobbies : public testing::Test {
 protected:
  /// Its number of rows stands for its name.
  detail::RequestPtr request(std::int64_t number) const {
    return std::make_unique<detail::Request>(
        detail::Request{{}, number, {}, Promise<HostArrays>(runtime_.worker(0)), {}});
  }
  bool enter(std::int64_t number) {
    detail::RequestPtr own = request(number);
    const bool entered = lobby.enter(own);
    EXPECT_EQ(own == nullptr, entered);
    return entered;
  }
  std::vector<std::int64_t> close() {
    detail::RequestQueue queue;
    const std::int64_t count = lobby.close(queue);
    detail::Requests taken;
    queue.take(queue.rows(), taken);
    EXPECT_EQ(std::ssize(taken), count);
    std::vector<std::int64_t> numbers(taken.size());
    std::ranges::transform(taken, numbers.begin(), &detail::Request::rows);
    return numbers;
  }

  detail::Lobby lobby;

 private:
  Runtime runtime_{{.workers = 1, .backend = Backend::host}};
};

TEST_F(Lobbies, AdmitAsManyAsTheyHaveSeatsInOrder) {
  EXPECT_FALSE(enter(1));
  lobby.open(2);
  EXPECT_THAT((std::array{enter(2), enter(3), enter(4)}), ElementsAre(true, true, false));
  EXPECT_THAT(close(), ElementsAre(2, 3));
  lobby.open(1000);
  EXPECT_TRUE(enter(5));
  EXPECT_THAT(close(), ElementsAre(5));
  EXPECT_FALSE(enter(6));
  lobby.open(-1);
  EXPECT_FALSE(enter(7));
  EXPECT_THAT(close(), ElementsAre());
}

TEST_F(Lobbies, HandOverEachRequestOnceWhileThreadsEnter) {
  constexpr std::int64_t each = 500;
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([this, first = (&thread - threads.data()) * each] {
      for (std::int64_t number = first + 1; number <= first + each; ++number) {
        while (!enter(number)) std::this_thread::yield();
      }
    });
  }
  std::vector<std::int64_t> wanted(threads.size() * each);
  std::iota(wanted.begin(), wanted.end(), 1);
  std::vector<std::int64_t> got;
  for (int round = 0; got.size() < wanted.size(); ++round) {
    lobby.open(round % 7);
    std::this_thread::yield();
    const std::vector<std::int64_t> came = close();
    EXPECT_LE(came.size(), round % 7);
    got.insert(got.end(), came.begin(), came.end());
  }
  std::ranges::sort(got);
  EXPECT_EQ(got, wanted);
}

}  // namespace
}  // namespace troupe::test
