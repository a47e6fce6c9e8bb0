// Loads each file that is named, and saves it twice: from the host, and from a worker.
#include <iostream>

#include <troupe/troupe.hpp>

using namespace troupe;

int main(int argc, char** argv) try {
  const Runtime runtime({.workers = 1});
  for (const std::string path : std::span(argv, argc).subspan(1)) {
    if (path.ends_with(".npy")) {
      save_npy(path + ".host", load_npy(path));
      save_npy(path + ".worker", load_npy(path, runtime.worker(0)));
      continue;
    }
    const SafetensorsFile file(path);
    NamedTensors tensors;
    for (const std::string& name : file.names()) tensors[name] = file.read(name, runtime.worker(0));
    save_safetensors(path + ".host", file.read_all(), file.metadata());
    save_safetensors(path + ".worker", tensors, file.metadata());
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
