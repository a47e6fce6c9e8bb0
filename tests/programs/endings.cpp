// Ways in which a process ends, pauses or runs short. endings.sh runs each, and says what must
// happen.
#include <csignal>
#include <cstdio>
#include <fstream>
#include <future>
#include <map>
#include <thread>

#include <pthread.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <troupe/troupe.hpp>

namespace {

using namespace troupe;
using namespace std::chrono_literals;

template <class Action>
void print_error_of(const Action& action) {
  try {
    action();
    std::puts("no error");
  } catch (const Error& error) {
    std::puts(error.what());
  }
  static_cast<void>(std::fflush(stdout));
}

Server make_server(const Worker& worker) {
  return {{worker},
          {{}},
          {},
          [](const Tensors& /*weights*/, const Tensors& inputs) { return inputs; },
          {.max_batch = 1}};
}

// Under mpirun, only the last process exits.
void exit_in_the_middle(Backend backend, int status) {
  const Runtime runtime({.workers = 2, .backend = backend});
  if (runtime.process() + 1 < runtime.process_count())
    return print_error_of([&] { runtime.world().barrier().get(); });
  for (const Worker& worker : runtime.workers()) {
    const Tensor x = worker.zeros({1024, 1024});
    for (int i = 0; i < 200; ++i) matmul(x, x);
  }
  std::this_thread::sleep_for(100ms);
  std::printf("still buffered");
  std::exit(status);  // NOLINT(concurrency-mt-unsafe)
}

void finish_slowly(Backend backend, int /*unused*/) {
  const Runtime runtime({.backend = backend, .peer_timeout = 2s});
  runtime.world().barrier().get();
  if (runtime.process() != 0) return;
  std::this_thread::sleep_for(5s);
  std::puts("saved");
}

// The worker's thread, a stream and a `receive` are all waiting while the process is stopped.
void be_stopped(Backend backend, int /*unused*/) {
  const Runtime runtime({.workers = 3, .backend = backend, .peer_timeout = 2s, .watchdog = 2s});
  std::promise<void> resumed;
  const std::shared_future<void> over = resumed.get_future().share();
  runtime.worker(1).launch(
      {}, [over](LaunchContext& context) { context.enqueue([over] { over.wait(); }); });
  runtime.worker(1).memory();
  runtime.worker(0).launch({}, [over](LaunchContext& /*context*/) { over.wait(); });
  auto received = std::async(
      std::launch::async, [&] { return runtime.world().receive(runtime.worker(2).empty({1}), 0); });
  std::this_thread::sleep_for(100ms);
  static_cast<void>(std::raise(SIGSTOP));
  std::this_thread::sleep_for(100ms);
  resumed.set_value();
  runtime.world().send(runtime.worker(0).zeros({1}), 2);
  print_error_of([&] {
    received.get();
    runtime.synchronize();
  });
}

void use_after_fork(Backend backend, int /*unused*/) {
  const Runtime runtime({.backend = backend});
  const Worker worker = runtime.worker(0);
  const Tensor x = worker.full({1}, 7);
  Loader loader(worker, {HostArray(std::array{1}, {1})});
  const Server server = make_server(worker);
  Promise<void> promise(worker);
  const Future<void> unready = promise.future();
  if (const pid_t child = fork(); child != 0) {
    int status = 0;
    waitpid(child, &status, 0);
    std::printf("child ended with %d, and x is %g\n", status, x.item<float>().get());
    return;
  }
  print_error_of([&] { x.download().get(); });
  print_error_of([&] { unready.get(); });
  print_error_of([&] { loader.next(); });
  print_error_of([&] { server.submit({HostArray(std::array{1.0F}, {1})}); });
}

// Each thread asks for a stack of 1 GiB, so the address space has room for only so many more.
void allow_threads(rlim_t count) {
  constexpr rlim_t stack = rlim_t{1} << 30;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, stack);
  pthread_setattr_default_np(&attributes);
  rlim_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  const rlimit limit{(pages * sysconf(_SC_PAGESIZE)) + (count * stack) + (stack / 2),
                     RLIM_INFINITY};
  setrlimit(RLIMIT_AS, &limit);
}

void run_out_of_threads(Backend backend, int count) {
  Runtime runtime({.workers = 1, .backend = backend});
  allow_threads(0);
  print_error_of([&] { Loader(runtime.worker(0), {HostArray(std::array{1}, {1})}); });
  allow_threads(count);
  print_error_of([&] { make_server(runtime.worker(0)); });
  allow_threads(count);
  print_error_of([&] { Runtime({.workers = 2, .backend = backend}).synchronize(); });
}

}  // namespace

// Takes the name of a case, the back end, and a number.
int main(int argc, char** argv) try {
  const std::map<std::string, void (*)(Backend, int)> cases{{"exit", exit_in_the_middle},
                                                            {"slow", finish_slowly},
                                                            {"stop", be_stopped},
                                                            {"fork", use_after_fork},
                                                            {"threads", run_out_of_threads}};
  const std::vector<std::string> words(argv + 1, argv + argc);
  cases.at(words.at(0))(words.at(1) == "cuda" ? Backend::cuda : Backend::host,
                        words.size() > 2 ? std::stoi(words[2]) : 0);
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
