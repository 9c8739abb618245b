// The kernels that no weight format affects.
#include "attend_split.cuh"
#include "attend_tiled.cuh"
#include "rotate.cuh"
#include "round_rows.cuh"
#include "routing.cuh"
#include "rows.cuh"
#include "shortlist.cuh"
