-- Holds the GPU jobs of the partitions below, so that gpuplan can start them. See docs/guides/slurm.md.
-- If your site writes AdminComment at submission, do so before this code, so that its mark comes last.
-- Use priority/multifactor. Under priority/basic, an owner's change of Nice lifts any hold.

-- Exactly the queues that have `apply: true` and `control: hold`.
local PARTITIONS = { planned = true }
-- The user that gpuplan runs Slurm's commands as: `id -u gpuplan`. No person may use it.
local PLANNER_UID = 4003
-- The resources whose jobs are held. Add "shard" or "mps" if a pool has it as its `gpu_resource`.
local RESOURCES = { "gpu" }

-- Slurm takes comments of 1,024 bytes. One that is longer than this gives way to gpuplan's notes for a while.
-- A user's edit may not give a job a new comment that is longer than this, nor change its partition or node list.
local LONG_COMMENT = 600

local function is_planned(partitions)
  for name in string.gmatch(partitions or "", "[^,]+") do
    if PARTITIONS[name] then return true end
  end
  return false
end

local function default_partition(part_list)
  for name, partition in pairs(part_list) do
    if partition.flag_default == 1 then return name end
  end
end

local function names_gpus(resources)
  for entry in string.gmatch(resources or "", "[^,]+") do
    for _, name in ipairs(RESOURCES) do
      if (entry .. ":"):find("%f[%w]" .. name .. "[:=]") and not entry:find("[:=]0$") then return true end
    end
  end
  return false
end

local function wants_gpus(job)
  return names_gpus(job.tres_per_job) or names_gpus(job.tres_per_node)
    or names_gpus(job.tres_per_socket) or names_gpus(job.tres_per_task)
end

-- gpuplan cannot start the parts of a heterogeneous job together, so Slurm schedules those.
local function is_heterogeneous(job)
  return job.het_job_offset ~= nil and job.het_job_offset ~= slurm.NO_VAL
end

-- The state's higher bits are flags.
local function is_pending(job_rec)
  return job_rec.job_state % 256 == 0
end

-- A comment's own text, the note of its pin, and the note of its hold.
local function split(comment)
  comment = comment or ""
  local text = comment:match("^(.-) ?#gpuplan:") or comment
  return text, comment:match(" #gpuplan:%d:%S*") or "", comment:match(" #gpuplan:%a+:%d+") or ""
end

local function is_held_by_a_person(comment)
  return (comment or ""):find("#gpuplan:held:", 1, true) ~= nil
end

local function refuse(why)
  slurm.log_user(why)
  return slurm.ESLURM_ACCESS_DENIED
end

function slurm_job_submit(job_desc, part_list, submit_uid)
  local text = job_desc.comment or ""
  local partitions = job_desc.partition or default_partition(part_list)
  if not is_planned(partitions) then return slurm.SUCCESS end
  if text:find("#gpuplan:", 1, true) then return refuse("a comment may not hold #gpuplan:") end
  if not wants_gpus(job_desc) or is_heterogeneous(job_desc) then return slurm.SUCCESS end

  -- Users cannot write AdminComment, so this mark proves whose hold it is.
  local mark = "gpuplan:1:" .. (job_desc.req_nodes or ""):gsub("%s+", ",")
  if #text > LONG_COMMENT then mark, text = mark .. " comment=" .. text, "" end
  job_desc.admin_comment = job_desc.admin_comment and (job_desc.admin_comment .. " " .. mark) or mark
  if job_desc.priority == 0 then job_desc.comment = text .. " #gpuplan:held:0" end
  job_desc.priority = 0
  return slurm.SUCCESS
end

-- A person's hold may come just after gpuplan has read the job. It must stand.
local function by_the_planner(job_desc, job_rec)
  local lifts = job_desc.priority == slurm.INFINITE or (job_desc.comment and not is_held_by_a_person(job_desc.comment))
  if lifts and job_rec.priority == 0 and is_held_by_a_person(job_rec.comment) then
    return refuse("a person holds this job")
  end
  return slurm.SUCCESS
end

-- Slurm passes one job_desc on from task to task of an array, with whatever was changed in it here.
local function by_a_person(job_desc, job_rec, uid)
  local text, pin, hold = split(job_rec.comment)
  if #text > LONG_COMMENT and (job_rec.admin_comment or ""):find(text, 1, true) then text = "" end
  local releases = job_desc.priority == slurm.INFINITE or (job_desc.comment or ""):find(":%d+ Released%.$")

  if job_desc.priority == 0 then
    job_desc.comment = text .. pin .. " #gpuplan:held:" .. job_rec.restart_cnt
  elseif releases and uid == job_rec.user_id and uid ~= 0 then
    -- A job that waits goes back to waiting for gpuplan. Anyone else's release is real, if Slurm allows it.
    if job_rec.priority == 0 then
      job_desc.priority = is_pending(job_rec) and slurm.NO_VAL or slurm.INFINITE
    end
    if job_rec.priority == 0 or not hold:find(":left:") then hold = " #gpuplan:waits:" .. job_rec.restart_cnt end
    job_desc.comment = text .. pin .. hold .. " Released."
  elseif job_desc.comment then
    text = split(job_desc.comment)
    if #text > LONG_COMMENT then return refuse("the comment is too long for this partition") end
    job_desc.comment = text .. pin .. hold
  end
  return slurm.SUCCESS
end

function slurm_job_modify(job_desc, job_rec, part_list, modify_uid)
  if modify_uid == PLANNER_UID then return by_the_planner(job_desc, job_rec) end
  local is_ours = is_planned(job_rec.partition) and names_gpus(job_rec.tres_fmt_req_str) and job_rec.het_job_id == 0
  local moves = is_planned(job_desc.partition) or (is_ours and (job_desc.partition or job_desc.req_nodes))
  if moves and modify_uid ~= 0 then return refuse("gpuplan starts the jobs of this partition") end
  if is_ours then return by_a_person(job_desc, job_rec, modify_uid) end
  return slurm.SUCCESS
end
