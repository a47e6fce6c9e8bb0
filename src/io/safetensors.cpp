// The format: the header's length in eight bytes, the header in JSON, and the values with no gaps.
#include <algorithm>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <troupe/files.hpp>

#include "io/stored.hpp"

namespace troupe {

namespace detail {

struct SafetensorsEntry {
  detail::StoredArray stored{};
  std::uint64_t end = 0;
  /// Why it cannot be read, if so.
  std::string obstacle{};
};

}  // namespace detail

namespace {

using detail::SafetensorsEntry;
using Json = nlohmann::json;

constexpr std::size_t max_safetensors_header = std::size_t{16} << 20;
constexpr std::string_view metadata_key = "__metadata__";
/// By `DType`.
constexpr std::array<std::string_view, 10> safetensors_types{"BOOL", "U8",  "I8",   "I16", "I32",
                                                             "I64",  "F16", "BF16", "F32", "F64"};

bool is_list_of_sizes(const Json& entry, const char* key) {
  return entry.contains(key) && entry[key].is_array() &&
         std::ranges::all_of(entry[key], [](const Json& item) {
           return item.is_number_unsigned() && item.get<std::uint64_t>() < std::uint64_t{1} << 62;
         });
}

SafetensorsEntry parse_entry(const detail::InputFile& file, const std::string& name,
                             const Json& entry, std::uint64_t start) {
  if (!entry.is_object() || !entry.contains("dtype") || !entry["dtype"].is_string() ||
      !is_list_of_sizes(entry, "shape") || !is_list_of_sizes(entry, "data_offsets") ||
      entry["data_offsets"].size() != 2) {
    file.fail(fmt::format(
        "the entry of {} needs a dtype, a shape and two data_offsets, none negative or too large",
        name));
  }
  SafetensorsEntry result{{.offset = start + entry["data_offsets"][0].get<std::uint64_t>()},
                          start + entry["data_offsets"][1].get<std::uint64_t>()};
  if (result.end < result.stored.offset) file.fail(fmt::format("{} ends before it begins", name));
  const auto type = entry["dtype"].get<std::string>();
  const auto* known = std::ranges::find(safetensors_types, type);
  if (known == safetensors_types.end()) {
    result.obstacle =
        fmt::format("the type of {}, {}, is not one of troupe's", name, type.substr(0, 32));
  } else if (entry["shape"].size() > Shape::max_rank) {
    result.obstacle = fmt::format("{} has more than {} axes", name, Shape::max_rank);
  } else {
    result.stored.type = static_cast<DType>(known - safetensors_types.begin());
    result.stored.shape = Shape(entry["shape"].get<std::vector<std::int64_t>>());
    if (result.stored.bytes() != result.end - result.stored.offset) {
      file.fail(fmt::format("{} is {}{}, which does not match its {} bytes", name, type,
                            to_string(result.stored.shape), result.end - result.stored.offset));
    }
  }
  return result;
}

Json read_header(const detail::InputFile& file, std::uint64_t length) {
  if (length > max_safetensors_header) {
    file.fail(fmt::format(
        "its header claims {} bytes, and the limit is {}; it may not be a safetensors file", length,
        max_safetensors_header));
  }
  Json header = Json::parse(file.read_text(8, length), nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) file.fail("its header is not a JSON object in UTF-8");
  return header;
}

template <class Named>
void write_safetensors(const std::string& path, const Named& named, const Metadata& metadata) {
  // The widest come first, so that each is aligned.
  std::vector<const typename Named::value_type*> order;
  order.reserve(named.size());
  for (const std::size_t size : {8, 4, 2, 1}) {
    for (const auto& entry : named) {
      if (size_of(entry.second.dtype()) == size) order.push_back(&entry);
    }
  }

  const auto reject = [&](const std::string& why) {
    throw Error(ErrorCode::invalid_argument, path + ": " + why);
  };
  Json header = Json::object();
  if (!metadata.empty()) header[metadata_key] = metadata;
  std::uint64_t offset = 0;
  for (const auto* entry : order) {
    const auto& [name, values] = *entry;
    if (name == metadata_key) reject("no tensor may be named __metadata__");
    const std::uint64_t end = offset + (values.shape().count() * size_of(values.dtype()));
    header[name] = {{"dtype", safetensors_types[static_cast<int>(values.dtype())]},
                    {"shape", std::vector(values.shape().begin(), values.shape().end())},
                    {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const Json::type_error&) {
    reject("names and metadata must be UTF-8");
  }
  text.append(-text.size() % 8, ' ');
  if (text.size() > max_safetensors_header)
    reject(fmt::format("the header would pass the limit of {} bytes", max_safetensors_header));

  detail::OutputFile file(path);
  file.write_number(text.size(), 8);
  file.write(std::as_bytes(std::span(text)));
  for (const auto* entry : order) write_values(file, entry->second);
  file.commit();
}

}  // namespace

struct SafetensorsFile::State {
  explicit State(const std::string& path) : file(path) {
    const std::uint64_t length = file.read_number(0, 8);
    const Json header = read_header(file, length);
    std::vector<std::pair<std::uint64_t, std::uint64_t>> spans;
    for (const auto& [name, entry] : header.items()) {
      if (name != metadata_key) {
        const SafetensorsEntry& parsed = entries[name] = parse_entry(file, name, entry, 8 + length);
        spans.emplace_back(parsed.stored.offset, parsed.end);
      } else if (!entry.is_null()) {
        if (!entry.is_object() || !std::ranges::all_of(entry, &Json::is_string))
          file.fail("its metadata is not a map of strings");
        metadata = entry.get<Metadata>();
      }
    }
    std::ranges::sort(spans);
    std::uint64_t end = 8 + length;
    for (const auto& span : spans) {
      if (span.first != end)
        file.fail(fmt::format("its tensors overlap or leave a gap, at byte {}", end));
      end = span.second;
    }
    if (end != file.size()) {
      file.fail(fmt::format("it is {}: its header describes {} bytes, but it has {}",
                            end > file.size() ? "cut off" : "too long", end, file.size()));
    }
  }

  const detail::StoredArray& find(const std::string& name) const {
    const auto entry = entries.find(name);
    if (entry == entries.end()) file.fail("it has no tensor named " + name);
    if (!entry->second.obstacle.empty()) file.fail(entry->second.obstacle);
    return entry->second.stored;
  }

  detail::InputFile file;
  Metadata metadata;
  std::map<std::string, SafetensorsEntry> entries;
};

SafetensorsFile::SafetensorsFile(const std::string& path)
    : state_(std::make_shared<const State>(path)) {}

const SafetensorsFile::State& SafetensorsFile::state() const {
  if (!state_)
    throw Error(ErrorCode::invalid_argument, "SafetensorsFile: this handle has been moved from");
  return *state_;
}

const Metadata& SafetensorsFile::metadata() const { return state().metadata; }

std::vector<std::string> SafetensorsFile::names() const {
  std::vector<std::string> names;
  for (const auto& [name, entry] : state().entries) names.push_back(name);
  return names;
}

HostArray SafetensorsFile::read(const std::string& name) const {
  return state().find(name).read(state_->file);
}

Tensor SafetensorsFile::read(const std::string& name, const Worker& worker) const {
  return state().find(name).read(state_->file, worker);
}

NamedArrays SafetensorsFile::read_all() const {
  for (const auto& [name, entry] : state().entries) state_->find(name);
  NamedArrays arrays;
  for (const auto& [name, entry] : state_->entries) arrays[name] = read(name);
  return arrays;
}

void save_safetensors(const std::string& path, const NamedArrays& arrays,
                      const Metadata& metadata) {
  write_safetensors(path, arrays, metadata);
}
void save_safetensors(const std::string& path, const NamedTensors& tensors,
                      const Metadata& metadata) {
  write_safetensors(path, tensors, metadata);
}

}  // namespace troupe
