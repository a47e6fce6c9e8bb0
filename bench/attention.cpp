// Attention, beside cuDNN called directly. torch_attention.py checks the results and times the same
// cases. Every peer is replayed from a graph.
#include <random>

#include "op_inputs.hpp"
#include "raw_cuda.hpp"
#include "raw_cudnn.hpp"

namespace {

using namespace troupe;

struct Case {
  std::string name;
  DType type;
  /// Of q. With `starts`, the batch and the tokens are those of the sequences and of the longest.
  Shape shape;
  std::int64_t key_tokens, key_heads;
  bool causal;
  std::vector<int> starts{};
  /// A bias is the same for all of the batch, and a mask for all heads.
  enum class Change : std::uint8_t { none, bias, mask, window };
  Change change = Change::none;
  static constexpr int window = 512;

  bool is_one_query() const { return shape[1] == 1; }
  bool is_long() const { return shape[1] > 8192; }
  bool has_raw_peer() const {
    return type != DType::f32 && !is_one_query() && !is_long() && !name.starts_with("own") &&
           change == Change::none;
  }
  int repeats() const { return is_long() ? 1 : 10; }

  /// q, k, v, the output gradient, and any bias or mask.
  std::vector<bench::Input> inputs() const {
    const auto heads = [&](std::int64_t tokens, std::int64_t count) {
      return bench::Input{starts.empty() ? Shape{shape[0], tokens, count, shape[3]}
                                         : Shape{starts.back(), count, shape[3]}};
    };
    std::vector all{heads(shape[1], shape[2]), heads(key_tokens, key_heads),
                    heads(key_tokens, key_heads), heads(shape[1], shape[2])};
    if (change == Change::bias) all.push_back({{1, shape[2], shape[1], key_tokens}});
    if (change == Change::mask)
      all.push_back(
          {.shape = {shape[0], 1, shape[1], key_tokens}, .values = bench::Input::Values::mask});
    return all;
  }

  std::string fields() const {
    std::string text = std::string(R"("causal": )") + (causal ? "true" : "false") +
                       R"(, "window": )" + std::to_string(change == Change::window ? window : 0) +
                       R"(, "starts": [)";
    for (const int start : starts) text += (start == 0 ? "" : ", ") + std::to_string(start);
    return text + "], ";
  }
};

std::vector<int> random_starts(std::size_t sequences, int longest) {
  std::minstd_rand random(1);
  std::vector<int> starts{0};
  while (starts.size() <= sequences)
    starts.push_back(starts.back() + 8 + static_cast<int>(random() % (longest - 7)));
  return starts;
}

void* address_of(const Tensor& tensor) {
  void* address = nullptr;
  tensor.worker().launch({.writes = {tensor}},
                         [&](LaunchContext& context) { address = context.write<void>(tensor); });
  tensor.worker().synchronize();
  return address;
}

void measure_raw(const Case& each, const Tensors& x, const Tensors& ours) {
  const Tensors theirs{empty_like(x[0]), empty_like(x[0]), empty_like(x[1]), empty_like(x[2])};
  bench::RawAttentionProblem problem{{},
                                     each.type,
                                     each.shape[0],
                                     each.shape[1],
                                     each.key_tokens,
                                     each.shape[2],
                                     each.key_heads,
                                     each.shape[3],
                                     each.causal,
                                     each.starts};
  std::ranges::transform(
      Tensors{x[0], x[1], x[2], theirs[0], x[3], theirs[1], theirs[2], theirs[3]},
      problem.heads.begin(), address_of);
  const bench::RawAttention raw = bench::plan_raw_attention(problem);
  if (!raw.forward) return;
  const bench::RawStream stream;
  for (const auto& [pass, enqueue] :
       {std::pair{", forward", raw.forward}, {", backward", raw.backward}}) {
    enqueue(stream.get());
    const bench::RawGraph graph(stream.get(), [&, &once = enqueue] {
      for (int i = 0; i < each.repeats(); ++i) once(stream.get());
    });
    bench::Samples seconds;
    for (int round = 0; round < 7; ++round)
      seconds.add(stream.seconds(2, [&] { graph.launch(stream.get()); }));
    bench::report("attention " + each.name + pass, "cudnn", "us", seconds, 1e6 / each.repeats());
  }
  for (std::size_t i = 0; i < ours.size(); ++i) {
    const Tensor wanted = cast(theirs[i], DType::f32);
    bench::require(
        (norm(cast(ours[i], DType::f32) - wanted) / norm(wanted)).item<float>().get() < 0.01,
        each.name);
  }
}

void measure_case(const Worker& worker, const bench::InputMaker& maker, const Case& each) {
  const Tensors x = maker.make(each.inputs(), each.type);
  AttentionOptions options{.causal = each.causal};
  if (!each.starts.empty()) options.starts = worker.upload(each.starts, {std::ssize(each.starts)});
  if (each.change == Case::Change::bias) options.bias = x[4];
  if (each.change == Case::Change::mask) options.mask = x[4];
  if (each.change == Case::Change::window) options.window = Case::window;
  const Attended forward = attention_with_log_sums(x[0], x[1], x[2], options);
  Tensors results{forward.y};
  const auto time = [&](const char* pass, const std::function<void()>& send) {
    const Program program = record([&] {
      for (int i = 0; i < each.repeats(); ++i) send();
    });
    const auto run = [&] { program.run(); };
    bench::report("attention " + each.name + pass, "troupe", "us",
                  bench::device_samples(worker, each.is_long() ? 3 : 7, 2, run),
                  1e6 / each.repeats());
  };
  time(", forward", [&] {
    attention_with_log_sums(x[0], x[1], x[2], options, into(forward.y), into(forward.log_sums));
  });
  if (!each.is_one_query()) {
    for (int i = 0; i < 3; ++i) results.push_back(empty_like(x[i]));
    time(", backward", [&] {
      attention_grad(x[3], x[0], x[1], x[2], forward, options, into(results[1]), into(results[2]),
                     into(results[3]));
    });
  }
  bench::describe_case("attention " + each.name, each.fields(), each.type, each.inputs(), results);
  if (each.has_raw_peer()) measure_raw(each, x, results);
}

// Of a forward and a backward pass, with their tensors.
void measure_memory() {
  const Runtime runtime({.workers = 1, .backend = Backend::cuda});
  const Worker worker = runtime.worker(0);
  for (std::int64_t tokens = 4096; tokens <= 32'768; tokens *= 2) {
    worker.reset_peak_memory();
    const Tensor q = worker.zeros({1, tokens, 32, 128}, DType::bf16),
                 k = worker.zeros({1, tokens, 8, 128}, DType::bf16);
    attention_grad(q, q, k, k, attention_with_log_sums(q, k, k, {.causal = true}),
                   {.causal = true});
    const MemoryInfo memory = worker.memory();
    const std::string name = "attention memory, " + std::to_string(tokens);
    bench::report_one(name, "peak", "MiB",
                      static_cast<double>(memory.peak + memory.peak_scratch) / (1 << 20));
    bench::report_one(name, "workspace", "MiB",
                      static_cast<double>(memory.peak_scratch) / (1 << 20));
    bench::report_one(name, "limit", "MiB", 256);
  }
}

// What a stream of new lengths costs, planning included.
void measure_new_lengths(const Worker& worker) {
  const Tensor all = worker.zeros({8, 1200, 12, 64}, DType::bf16);
  const double seconds = bench::seconds_of([&] {
    for (std::int64_t tokens = 1000; tokens < 1200; ++tokens) {
      const Tensor x = slice(all, 1, 0, tokens);
      attention(x, x, x, {.causal = true});
    }
    worker.synchronize();
  });
  bench::report_one("attention, 200 new lengths", "troupe", "ms", seconds * 1e3);
}

void measure() {
  const std::vector<Case> cases{
      {"gpt2", DType::bf16, {8, 1024, 12, 64}, 1024, 12, true},
      {"encoder", DType::f16, {256, 128, 12, 32}, 128, 12, false, random_starts(256, 128)},
      {"packed", DType::bf16, {8, 4096, 32, 128}, 4096, 8, true, random_starts(8, 4096)},
      {"grouped", DType::bf16, {4, 2048, 32, 128}, 2048, 8, true},
      {"grouped 4,096", DType::bf16, {2, 4096, 32, 128}, 4096, 8, true},
      {"gpt2 at batch 32", DType::bf16, {32, 1024, 12, 64}, 1024, 12, true},
      {"512 with a bias", DType::bf16, {16, 512, 12, 64}, 512, 12, false, {}, Case::Change::bias},
      {"512 with a mask", DType::bf16, {16, 512, 12, 64}, 512, 12, false, {}, Case::Change::mask},
      {"8,192", DType::bf16, {1, 8192, 32, 128}, 8192, 8, true},
      {"8,192 with a window",
       DType::bf16,
       {1, 8192, 32, 128},
       8192,
       8,
       true,
       {},
       Case::Change::window},
      {"f32", DType::f32, {8, 1024, 12, 64}, 1024, 12, true},
      {"f32 grouped", DType::f32, {1, 2048, 32, 128}, 2048, 8, true},
      {"32,768", DType::bf16, {1, 32'768, 12, 64}, 32'768, 12, true},
      {"32,768 grouped", DType::bf16, {1, 32'768, 8, 128}, 32'768, 2, true},
      {"one query, batch 1", DType::bf16, {1, 1, 32, 128}, 4096, 8, false},
      {"one query, batch 64", DType::bf16, {64, 1, 16, 128}, 4096, 4, false},
      {"one query of gpt2, batch 1", DType::bf16, {1, 1, 12, 64}, 4096, 12, false},
      {"one query of gpt2, batch 64", DType::bf16, {64, 1, 12, 64}, 4096, 12, false}};
  for (const bool cudnn : {true, false}) {
    // A program repeats its op, and all but one would be left out.
    const Runtime runtime({.workers = 1, .backend = Backend::cuda, .fuse = false, .cudnn = cudnn});
    const bench::InputMaker maker(runtime.worker(0), 1 << 28);
    for (Case each : cases) {
      if (!cudnn && !each.is_long() && each.name != "gpt2" && each.name != "grouped") continue;
      if (!cudnn) each.name = "own " + each.name;
      measure_case(runtime.worker(0), maker, each);
    }
    if (cudnn) measure_new_lengths(runtime.worker(0));
  }
  measure_memory();
}

}  // namespace

int main() { return bench::run(measure); }
