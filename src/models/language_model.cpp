// A folder of Hugging Face's: checking it, reading its weights, and writing another.
#include <cmath>
#include <deque>
#include <filesystem>

#include <fmt/format.h>

#include <troupe/language_model.hpp>
#include <troupe/troupe.hpp>

#include "models/config.hpp"
#include "models/llama_layers.hpp"

namespace troupe {

using detail::Llama;
using detail::refuse_for_model;

namespace {

namespace fs = std::filesystem;

bool is_there(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

std::string config_in(const fs::path& folder) {
  std::error_code error;
  if (!fs::is_directory(folder, error))
    throw Error(ErrorCode::file, folder.string() +
                                     ": it is not a folder; download the model's files first, as "
                                     "with huggingface_hub's snapshot_download");
  return folder / "config.json";
}

std::string weights_in(const fs::path& folder) {
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (is_there(folder / name)) return folder / name;
  }
  throw Error(ErrorCode::file,
              folder.string() + ": it has no model.safetensors, and no index of such files");
}

/// The small files of a folder. All are written before any takes an old one's place.
class SmallFiles {
 public:
  /// With no text, the file is to be removed.
  void add(const fs::path& path, const std::optional<std::string>& text) {
    if (!text) return unwanted_.push_back(path);
    written_.emplace_back(path).write(std::as_bytes(std::span(*text)));
  }
  void commit() {
    for (detail::OutputFile& file : written_) file.commit();
    std::error_code error;
    for (const fs::path& path : unwanted_) fs::remove(path, error);
  }

 private:
  std::deque<detail::OutputFile> written_;
  std::vector<fs::path> unwanted_;
};

// Given both a model and adapters, transformers would apply those to it, though they may be merged.
fs::path made_folder(const std::string& folder, const char* other_kind) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) throw Error(ErrorCode::file, folder + ": cannot make the folder: " + error.message());
  if (is_there(fs::path(folder) / other_kind))
    throw Error(ErrorCode::file,
                fmt::format("{}: it has {}; save a model and its adapters in a folder each", folder,
                            other_kind));
  return folder;
}

detail::Json without_type(detail::Json config) {
  config.erase("dtype");
  config.erase("torch_dtype");
  return config;
}

// As transformers does, it removes the shards of an earlier save, which a reader could prefer.
void remove_shards(const fs::path& folder) {
  std::error_code error;
  fs::remove(folder / "model.safetensors.index.json", error);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    std::string name = entry.path().filename();
    std::ranges::replace_if(name, [](char c) { return c >= '0' && c <= '9'; }, '0');
    if (name == "model-00000-of-00000.safetensors") fs::remove(entry.path(), error);
  }
}

// They belong together, so none may stay from another model.
void copy_tokenizer(const fs::path& from, const fs::path& to, SmallFiles& files) {
  const std::array names{"tokenizer.json",
                         "tokenizer_config.json",
                         "special_tokens_map.json",
                         "added_tokens.json",
                         "chat_template.jinja",
                         "tokenizer.model",
                         "vocab.json",
                         "merges.txt"};
  if (std::ranges::none_of(names, [&](const char* name) { return is_there(from / name); })) return;
  for (const char* name : names) {
    if (is_there(from / name)) {
      const detail::InputFile file(from / name);
      files.add(to / name, file.read_text(0, file.size()));
    } else {
      files.add(to / name, std::nullopt);
    }
  }
}

}  // namespace

struct LanguageModel::State {
  State(const std::string& folder, std::optional<DType> wanted)
      : config(config_in(folder)),
        model(read_llama(config)),
        defaults(read_generation_defaults(config)),
        folder(fs::absolute(folder)) {
    attention_dropout = config.number("attention_dropout", 0, 1).value_or(0);
    // Older versions of transformers wrote their default there.
    default_length = config.integer("max_length", 2);
    if (default_length == 20) default_length.reset();
    config.refuse_the_rest();
    if (const fs::path path = this->folder / "generation_config.json"; is_there(path)) {
      detail::SettingsFile own(path);
      const std::optional<std::vector<std::int32_t>> stop = defaults.stop;
      defaults = read_generation_defaults(own);
      if (!defaults.stop) defaults.stop = stop;
      default_length = own.integer("max_length", 2);
      own.refuse_the_rest();
      generation_config = own.json();
    }
    type = wanted.value_or(checked_file().dtype(Llama::table));
    if (!is_floating(type))
      refuse_for_model(
          fmt::format("it cannot compute in {}; use a floating type", to_string(type)));
  }

  /// It is opened for each use, since a `save` may have replaced it.
  SafetensorsFile checked_file() const {
    const std::string weights_path = weights_in(folder);
    SafetensorsFile file(weights_path);
    if (without_type(detail::SettingsFile(folder / "config.json").json()) !=
        without_type(config.json()))
      config.fail("it has changed since it was read; make a new LanguageModel");
    const auto fail = [&](const std::string& why) {
      throw Error(ErrorCode::file, weights_path + ": " + why);
    };
    const std::vector<std::string> names = file.names();
    if (model.layers > std::ssize(names))
      fail(fmt::format("it has too few tensors for the {} layers of config.json", model.layers));
    std::set<std::string> unused(names.begin(), names.end());
    for (const auto& [name, shape, split, is_adapter] : model.weights(1)) {
      if (is_adapter) continue;
      if (file.shape(name) != shape || !is_floating(file.dtype(name)))
        fail(fmt::format("{} is {}{}, but config.json asks for floats of {}", name,
                         to_string(file.dtype(name)), to_string(file.shape(name)),
                         to_string(shape)));
      unused.erase(name);
    }
    if (unused.erase("lm_head.weight") != 0 &&
        !std::ranges::equal(file.read("lm_head.weight").bytes(), file.read(Llama::table).bytes()))
      fail("lm_head.weight differs from the embedding, but config.json sets tie_word_embeddings");
    for (const std::string& name : unused) {
      if (!name.ends_with("rotary_emb.inv_freq"))
        fail(fmt::format("it has {}, for which config.json has no use", name));
    }
    return file;
  }

  /// Throws unless they are this model's. Others `may_be_beside` them, under other prefixes.
  void check_weights(const Weights& weights, bool may_be_beside = false) const {
    NamedTensors unused = weights.all();
    for (const auto& [name, tensor] : unused) {
      if (model.lora && name.starts_with(Llama::alpha_prefix) && name != model.alpha_mark())
        refuse_for_model(fmt::format(
            "the adapters were made with an alpha of {}, but with_lora has been given {}",
            name.substr(Llama::alpha_prefix.size()), model.lora.value_or(LoraOptions()).alpha));
    }
    for (const auto& [name, shape, split, is_adapter] : model.weights(1)) {
      if (weights[name].shape() != shape || !is_floating(weights[name].dtype()))
        refuse_for_model(fmt::format("{} is {}{}, but must be floats of {}", name,
                                     to_string(weights[name].dtype()),
                                     to_string(weights[name].shape()), to_string(shape)));
      unused.erase(name);
    }
    for (const auto& [name, tensor] : unused) {
      if (!may_be_beside || name.starts_with("model.") || name.starts_with("lm_head."))
        refuse_for_model("it has no use for the weight " + name);
    }
  }

  /// From the file, or an adapter's first values.
  auto reader(const Group& group) const {
    return [file = checked_file(), group,
            generator = std::make_shared<Generator>(
                Generator{model.lora.value_or(LoraOptions()).seed})](const Llama::Weight& weight) {
      const auto& [name, shape, split, is_adapter] = weight;
      if (!is_adapter) return file.read(name, group, split);
      if (!name.ends_with(Llama::adapter_a)) return group.zeros(shape, DType::f32, split);
      const double bound = 1 / std::sqrt(shape[1]);
      return group.random(shape, Uniform{-bound, bound}, DType::f32, generator.get(), split);
    };
  }

  /// The weights of the same model with no adapters.
  NamedTensors merged(const Weights& weights) const {
    NamedTensors all = weights.all();
    all.erase(model.alpha_mark());
    for (const Llama::Weight& weight : model.weights(1)) {
      if (!weight.name.ends_with(Llama::adapter_a)) continue;
      const std::string product = weight.name.substr(0, weight.name.rfind(Llama::adapter_a));
      const auto take = [&](const char* end) {
        return cast(all.extract(product + end).mapped(), DType::f32);
      };
      const Tensor change = matmul(take(Llama::adapter_b), take(Llama::adapter_a),
                                   {.alpha = model.adapter_scale(), .tf32 = false});
      Tensor& base = all.at(product + ".weight");
      base = cast(cast(base, DType::f32) + change, base.dtype());
    }
    return all;
  }

  /// One at a time, so that only one is ever there in two types.
  template <class Place>
  Weights placed(const Group& group, const Place& place) const {
    NamedTensors all;
    for (const Llama::Weight& weight : model.weights(group.size())) {
      const Tensor own = place(weight);
      all[weight.name] = own.dtype() == type ? own : cast(own, type);
    }
    return all;
  }

  detail::SettingsFile config;
  Llama model;
  GenerationOptions defaults;
  fs::path folder;
  std::optional<detail::Json> generation_config;
  std::optional<std::int64_t> default_length;
  double attention_dropout = 0;
  DType type = DType::f32;
};

LanguageModel::LanguageModel(const std::string& folder, std::optional<DType> type)
    : state_(std::make_shared<const State>(folder, type)) {}

const LanguageModel::State& LanguageModel::state() const {
  if (!state_) refuse_for_model("this handle has been moved from");
  return *state_;
}

LanguageModel LanguageModel::with_lora(const LoraOptions& options) const {
  if (state().model.lora) refuse_for_model("it has adapters already");
  if (options.rank < 1 || options.rank > 1 << 16 || !std::isfinite(options.alpha) ||
      options.alpha == 0 || options.targets.empty())
    refuse_for_model(
        fmt::format("the rank is {}, alpha is {}, and there are {} targets; use a rank of 1 to "
                    "65,536, an alpha "
                    "that is finite and not 0, and some targets",
                    options.rank, options.alpha, options.targets.size()));
  const std::vector<std::string> known = LoraOptions().targets;
  for (const std::string& target : options.targets) {
    if (std::ranges::count(known, target) == 0)
      refuse_for_model(
          fmt::format("it has no product {}; use some of {}", target, fmt::join(known, ", ")));
  }
  const auto adapted = std::make_shared<State>(state());
  adapted->model.lora = options;
  LanguageModel model = *this;
  model.state_ = adapted;
  return model;
}

DType LanguageModel::dtype() const { return state().type; }
std::int64_t LanguageModel::vocabulary() const { return state().model.vocabulary; }
std::int64_t LanguageModel::max_length() const { return state().model.max_length; }
std::optional<std::int64_t> LanguageModel::default_length() const { return state().default_length; }
const GenerationOptions& LanguageModel::generation_defaults() const { return state().defaults; }

Weights LanguageModel::weights(const Group& group) const {
  return state().placed(group, state().reader(group));
}

Weights LanguageModel::weights(const Group& group, const Weights& values) const {
  state().check_weights(values);
  return state_->placed(group, [&](const Llama::Weight& weight) {
    return weight.split ? distribute(values[weight.name], group, *weight.split)
                        : replicate(values[weight.name], group);
  });
}

Tensor LanguageModel::operator()(const Weights& weights, const Tensor& tokens) const {
  require_tokens(state().model, tokens);
  return (*this)(weights, tokens, TokenContext(tokens));
}

Tensor LanguageModel::operator()(const Weights& given, const Tensor& tokens,
                                 const TokenContext& context) const {
  const Llama& model = state().model;
  state_->check_weights(given, /*may_be_beside=*/true);
  const Weights weights = model.as_trained(given);
  const Tensor positions = context.positions(), frequencies = model.frequencies(tokens.group());
  Tensor x = model.embedded(weights, tokens);
  for (std::int64_t layer = 0; layer < model.layers; ++layer)
    x = model.block(weights, layer, std::move(x), context, positions, frequencies);
  return model.logits(weights, context.needed(x));
}

std::vector<Parameter> LanguageModel::parameters(const Group& group) const {
  const auto read = state().reader(group);
  std::vector<Parameter> all;
  for (const Llama::Weight& weight : state().model.weights(group.size()))
    all.push_back({weight.name, read(weight)});
  return all;
}

std::vector<DataParallel::Layer> LanguageModel::layers() const {
  if (state().attention_dropout != 0) state_->config.refuse("attention_dropout");
  return detail::layers_of({state_, &state_->model});
}

std::vector<ParameterGroup> LanguageModel::groups() const {
  if (!state().model.lora) return {};
  return {{.names = {"*.lora_*"}}, {.names = {"*"}, .frozen = true}};
}

std::vector<std::pair<std::string, Split>> LanguageModel::splits(int workers) const {
  if (workers < 1) refuse_for_model(fmt::format("it cannot be split over {} workers", workers));
  std::vector<std::pair<std::string, Split>> all;
  for (const auto& [name, shape, split, is_adapter] : state().model.weights(workers)) {
    if (split) all.emplace_back(name, *split);
  }
  return all;
}

void LanguageModel::save(const std::string& folder, const Weights& weights) const {
  const State& own = state();
  own.check_weights(weights);
  const fs::path to = made_folder(folder, "adapter_config.json");

  SmallFiles files;
  detail::Json config = own.config.json();
  const DType type = weights[Llama::table].dtype();
  config["torch_dtype"] = config["dtype"] =
      fmt::format("{}float{}", type == DType::bf16 ? "b" : "", 8 * size_of(type));
  files.add(to / "config.json", config.dump(2) + '\n');
  files.add(
      to / "generation_config.json",
      own.generation_config ? std::optional(own.generation_config->dump(2) + '\n') : std::nullopt);
  copy_tokenizer(own.folder, to, files);
  save_safetensors(to / "model.safetensors", own.merged(weights), {{"format", "pt"}});
  files.commit();
  remove_shards(to);
}

void LanguageModel::save_adapters(const std::string& folder, const Weights& weights) const {
  const std::optional<LoraOptions>& lora = state().model.lora;
  if (!lora) refuse_for_model("it has no adapters; call with_lora first, or use `save`");
  state_->check_weights(weights);
  NamedTensors adapters;
  for (const Llama::Weight& weight : state_->model.weights(1)) {
    if (weight.is_adapter && weight.shape.count() != 0)
      adapters["base_model.model." + weight.name] = weights[weight.name];
  }
  const detail::Json config{{"peft_type", "LORA"},
                            {"task_type", "CAUSAL_LM"},
                            {"r", lora->rank},
                            {"lora_alpha", lora->alpha},
                            {"target_modules", lora->targets},
                            {"base_model_name_or_path", state_->folder.string()}};
  const fs::path to = made_folder(folder, "config.json");
  SmallFiles files;
  files.add(to / "adapter_config.json",
            config.dump(2, ' ', false, detail::Json::error_handler_t::replace) + '\n');
  save_safetensors(to / "adapter_model.safetensors", adapters, {{"format", "pt"}});
  files.commit();
}

}  // namespace troupe
