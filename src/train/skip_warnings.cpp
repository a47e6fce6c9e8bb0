// The count comes down as any download does, and a callback compares it.
#include "train/skip_warnings.hpp"

#include "api/internal.hpp"
#include "core/warning.hpp"

namespace troupe::detail {

SkipWarnings::~SkipWarnings() {
  try {
    look();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the runtime has gone.
  }
}

void SkipWarnings::note_step() {
  if (++steps_ % 64 == 0) look();
}

void SkipWarnings::look() const {
  if (model_ == nullptr || is_recording()) return;
  peek(model_->skipped_steps,
       [told = told_, who = model_->layout->settings.who](std::int64_t skipped) {
         if (skipped == told->latest || skipped - told->before < 2 * (told->latest - told->before))
           return;
         told->latest = skipped;
         print_warning(fmt::format(
             "{}: it has skipped {} step{} so far, whose gradient was not finite; see stats()", who,
             skipped, skipped == 1 ? "" : "s"));
       });
}

}  // namespace troupe::detail
