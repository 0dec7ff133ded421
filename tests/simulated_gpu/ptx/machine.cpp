// Runs one launch: a block at a time, and in a block one warp at a time, from barrier to barrier.
// build.py includes machine.h before this.
#include <map>
#include <numeric>
#include <random>
#include <tuple>

// ---- Global memory is asked for a region at a time, when a kernel first touches it.
static Find find_region;
static std::map<u64, Region *> regions;  // by their ends
Region *region_at(u64 address) {
  auto known = regions.upper_bound(address);
  if (known != regions.end() && known->second->start <= address) return known->second;
  Region *found = find_region(address);
  if (!found) fail("memory is freed, pageable or out of bounds");
  return regions[found->end] = found;
}

// ---- The model of time. Between two branches or barriers the schedule is taken to be perfect:
// it lasts as long as its longest chain of operands, or as its busiest pipe.
static void settle(Warp &w, int sharing, Tally &tally) {
  s64 busiest = *std::max_element(w.busy, w.busy + PIPES);
  w.latest = w.fence = later(w.latest, {w.fence.cycle + busiest * sharing, w.fence.loads});
  for (int p = 0; p < PIPES; p++) tally.busy[p] += w.busy[p], w.busy[p] = 0;
}
static void account(Warp &w, const Instruction &I, u32 lanes) {
  Moment at = I.guard ? later(w.fence, w.ready[I.guard]) : w.fence;
  if (lanes) for (int i = I.outputs; i < I.count; i++) at = later(at, w.ready[I.at[i]]);
  if (I.cost) {
    w.latest = later(w.latest, at), w.issued++, w.busy[ISSUE]++;
    if (I.pipe != ISSUE && lanes) w.busy[I.pipe] += I.cost * wavefronts;
  }
  if (lanes) for (int i = 0; i < I.outputs; i++)
    w.ready[I.at[i]] = {at.cycle + I.latency + w.extra.cycle, at.loads + w.extra.loads};
}

// Runs a warp to its next barrier. Lanes that part at a branch meet at the next collective.
static void run(Warp &w, const Instruction *code, int sharing, Tally &tally, s64 *profile) {
  vector<std::pair<u32, int>> pending;
  u32 active = w.lanes, parked = 0;
  for (int parked_at = -1;;) {
    if (!active && pending.size()) std::tie(active, w.pc) = pending.back(), pending.pop_back();
    if (!active) std::swap(active, parked), w.pc = parked_at;
    if (!active) return;
    const Instruction &I = code[pc_now = w.pc++];
    if ((I.kind == COLLECTIVE || I.kind == BARRIER) && active != w.lanes) {
      if (parked && parked_at != pc_now) fail("lanes wait at different collectives");
      parked |= active, parked_at = pc_now, active = 0;
      continue;
    }
    u32 lanes = active;
    if (I.guard) for (int l = 0; l < 32; l++) lanes &= ~(u32((w.r[I.guard][l] & 1) == u32(I.negated)) << l);
    w.extra = {}, wavefronts = 1;
    if (lanes) ops[I.op](w, I, lanes);
    account(w, I, lanes);
    if (++tally.total > 1 << 28) fail("a block does not end");
    if (I.kind < BARRIER) continue;
    s64 before = w.fence.cycle;
    settle(w, sharing, tally);
    w.latest.cycle = w.fence.cycle += I.latency;
    if (!w.id) profile[pc_now] += w.fence.cycle - before;
    if (I.kind == BARRIER) return;
    if (I.kind == EXIT) w.lanes &= ~lanes, active &= ~lanes;
    else if (lanes == active) w.pc = R(0)[0];
    else if (lanes) pending.push_back({lanes, R(0)[0]}), active &= ~lanes;
  }
}

// Registers 1 to 7 are %tid.x, %ctaid.xyz and %nctaid.xyz. `order`: 0 warps and blocks forward,
// 1 both backward, else a seed to shuffle them.
extern "C" const char *launch(const Instruction *code, const Op *functions, int registers, const u64 *initial, const int *grid,
    int count, int shared_size, Find find, int order, Tally *tallies, s32 *found,
    s64 *profile, int *where) {
  static vector<u64> file;
  static vector<Seen> shared_seen;
  file.resize(max(file.size(), size_t(count) * registers * 32));
  shared_seen.assign(shared_size, {});
  shared = {0, u64(shared_size), shared_bytes, shared_seen.data()};
  static Region nowhere;
  regions.clear();
  recent = &nowhere, find_region = find, ops = functions, races = found, interval = 0;
  for (size_t i = 0; i < size_t(count) * registers; i++) std::fill_n(&file[32 * i], 32, initial[i % registers]);
  std::mt19937 random(order);
  auto arranged = [&](int n) {
    vector<int> all(n);
    std::iota(all.begin(), all.end(), 0);
    if (order == 1) std::reverse(all.begin(), all.end());
    if (order > 1) std::shuffle(all.begin(), all.end(), random);
    return all;
  };
  const char *fault = 0;
  try {
    for (int block : arranged(grid[0] * grid[1] * grid[2])) {
      Tally &tally = tallies[block];
      vector<Moment> ready(count * registers);
      vector<Warp> warps(count);
      int special[] = {block % grid[0], block / grid[0] % grid[1], block / grid[0] / grid[1], grid[0], grid[1], grid[2]};
      for (int i = 0; i < count; i++) {
        Warp &w = warps[i];
        w.r = (u64 (*)[32])&file[size_t(i) * registers * 32], w.ready = &ready[i * registers], w.id = i, w.lanes = ~0u;
        std::iota(w.r[1], w.r[1] + 32, 32 * i);
        for (int s = 0; s < 6; s++) std::fill_n(w.r[2 + s], 32, special[s]);
      }
      memset(shared_bytes, 0xff, shared_size);
      for (block_start = ++interval;; interval++, tally.barriers++) {
        Moment met = {};
        for (int i : arranged(count)) run(warps[i], code, (count + 3) / 4, tally, profile);
        for (Warp &w : warps) {
          if (!w.lanes != !warps[0].lanes || (w.lanes && w.pc != warps[0].pc)) fail("warps wait at different barriers");
          met = later(met, w.fence), tally.instructions = max(tally.instructions, w.issued);
        }
        for (Warp &w : warps) w.latest = w.fence = met;
        tally.cycles = met.cycle, tally.loads = met.loads;
        if (!warps[0].lanes) break;
      }
    }
  } catch (Fault &caught) { fault = caught.what, *where = caught.pc; }
  return fault;
}
